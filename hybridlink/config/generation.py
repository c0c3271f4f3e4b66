"""These settings govern a generation. `rollout.engine.sequence` applies them."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from hybridlink.config.loader import Settings, validate

ExitRule = Literal["head", "cosine", "sampled"]
DraftSource = Literal["link", "ngram", "none"]


class Span(Settings):
    """These settings say when a latent span ends. A checkpoint carries its own."""

    exit_rule: ExitRule = "head"
    """`head`: a span ends when the LM head's best token is `</latent>`. `cosine`: when the embedding nearest to the
    next vector is. `sampled`: with the probability that the head gives it, so that RL can score the choice."""
    min_steps: NonNegativeInt = 4
    """A span takes at least this many latent steps."""
    max_steps: NonNegativeInt = 200
    """A span is closed after this many latent steps; 0 is no bound."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if 0 < self.max_steps < self.min_steps:
            raise ValueError(f"min_steps ({self.min_steps}) is above max_steps ({self.max_steps})")
        return self


class SpanChanges(Settings):
    """Each span setting that is given here replaces the checkpoint's."""

    exit_rule: ExitRule | None = None
    """`head`: a span ends when the LM head's best token is `</latent>`. `cosine`: when the embedding nearest to the
    next vector is. `sampled`: with the probability that the head gives it. The default is the checkpoint's."""
    min_steps: NonNegativeInt | None = None
    """A span takes at least this many latent steps. The default is the checkpoint's."""
    max_steps: NonNegativeInt | None = None
    """A span is closed after this many latent steps; 0 is no bound. The default is the checkpoint's."""

    def applied_to(self, span: Span) -> Span:
        return validate(Span, span.model_dump() | self.model_dump(exclude_none=True), "span")


class Sampling(Settings):
    temperature: NonNegativeFloat = 0.0
    """The logits are divided by this before a token is sampled; 0 is greedy."""
    top_k: NonNegativeInt = 0
    """Sample among this many of the likeliest tokens; 0 is all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together have this probability."""
    repetition_penalty: PositiveFloat = 1.0
    """A value above 1 makes the tokens of the prompt and of the output so far less likely."""


class Rules(Settings):
    budget: PositiveInt = 4096
    """One turn may generate this many KV positions: text tokens and latent steps."""
    count_tool_tokens: bool = False
    """The tokens of tool results use up the budget too."""
    max_context: PositiveInt | None = None
    """An episode may take this many positions. The model's own limit applies in any case."""
    span: SpanChanges = SpanChanges()
    """These replace the checkpoint's bounds and exit rule for latent spans."""
    density: PositiveInt | None = None
    """A latent step holds this many tokens. It is one of the checkpoint's `densities`, by default the lowest."""
    confidence: float | None = Field(default=None, ge=0, le=1)
    """With the lookahead link, a token joins a merged thought if the link gives it this probability. A lower value
    saves more forward passes, and risks more errors. The default is the checkpoint's."""
    draft: DraftSource | None = None
    """Speculative decoding changes no text. `link` drafts with the lookahead link, and `ngram` by prompt lookup.
    The default is `link` where the checkpoint and the back end have it, and otherwise `none`."""
    text_only: bool = False
    """Never open a latent span."""
    max_tool_calls: NonNegativeInt = 5
    """One turn may make this many tool calls."""
    max_calls_per_tool: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """Single tools can have lower limits, such as `{search: 2}`."""
    at_tool_cap: Literal["end", "notice"] = "end"
    """A call beyond a limit ends the turn, or gets a notice as its result and the turn goes on."""
    max_turns: PositiveInt = 30
    """One turn may have this many rounds of text, each but the last followed by a tool result."""
    think_guard: bool = True
    """Rule out `<think>` inside a think block, and `</think>` outside one."""
    result_guard: bool = True
    """End a turn in which the model writes `<result>` itself."""
    loop_window: NonNegativeInt = 64
    """End a turn once this many tokens or latent steps in a row repeat a cycle; 0 is never."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """The chat template gets these arguments, such as `{enable_thinking: false}`, which also rules out `<think>`."""

    @property
    def may_think(self) -> bool:
        return self.chat_template_kwargs.get("enable_thinking") is not False


class EngineSettings(Settings):
    """These settings change speed and memory, and never what is generated."""

    max_batch: PositiveInt = 64
    """One forward pass takes up to this many sequences."""
    prefill_chunk: PositiveInt | None = None
    """One pass takes this many positions of prompts and tool results: by default 8,192 on a GPU, 1,024 on a CPU."""
    cache_tokens: PositiveInt | None = None
    """The KV cache holds this many positions, for all sequences together. By default it takes half the free GPU
    memory, or 2 GiB on a CPU."""
    draft_threshold: float | None = Field(default=None, ge=0, le=1)
    """Speculative decoding drafts a token if its estimated chance of acceptance is at least this. By default it rises
    with the batch size, and a large batch drafts nothing."""
    tool_threads: PositiveInt = 8
    """This many tool calls run at once."""
    enforce_eager: bool = False
    """On a GPU, run the decode step without CUDA graphs and without compilation."""
    compile: bool = True
    """On a GPU, fuse the decode step with `torch.compile` after 2,000 steps, so that a short job never waits."""

    def prefill_positions(self, device_type: str) -> int:
        return self.prefill_chunk or (1024 if device_type == "cpu" else 8192)
