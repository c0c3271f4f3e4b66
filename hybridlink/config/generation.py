"""The settings that govern a generation. `rollout.engine.sequence` applies them."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from hybridlink.config.loader import Settings, validate

# `head`: the LM head's best token is `</latent>`. `cosine`: the embedding nearest to the next vector is.
# `sampled`: with the probability that the head gives it, so that RL can score the choice.
ExitRule = Literal["head", "cosine", "sampled"]


class Span(Settings):
    """When a latent span ends. A checkpoint carries its own."""

    exit_rule: ExitRule = "head"
    min_steps: NonNegativeInt = 4
    max_steps: NonNegativeInt = 200  # 0: no bound

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if 0 < self.max_steps < self.min_steps:
            raise ValueError(f"min_steps ({self.min_steps}) is above max_steps ({self.max_steps})")
        return self


class SpanChanges(Settings):
    """Those that are given replace the checkpoint's."""

    exit_rule: ExitRule | None = None
    min_steps: NonNegativeInt | None = None
    max_steps: NonNegativeInt | None = None

    def applied_to(self, span: Span) -> Span:
        return validate(Span, span.model_dump() | self.model_dump(exclude_none=True), "span")


class Sampling(Settings):
    temperature: NonNegativeFloat = 0.0  # 0: greedy
    top_k: NonNegativeInt = 0  # 0: off
    top_p: float = Field(default=1.0, gt=0, le=1)
    repetition_penalty: PositiveFloat = 1.0


class Rules(Settings):
    budget: PositiveInt = 4096  # forward passes in one turn
    count_tool_tokens: bool = False  # results use up the budget too
    max_context: PositiveInt | None = None  # the model's own limit applies in any case
    span: SpanChanges = SpanChanges()
    text_only: bool = False
    max_tool_calls: NonNegativeInt = 5
    max_calls_per_tool: dict[str, NonNegativeInt] = Field(default_factory=dict)
    at_tool_cap: Literal["end", "notice"] = "end"
    max_turns: PositiveInt = 30  # rounds of text, each but the last followed by a result
    think_guard: bool = True  # no `<think>` inside a think block and no `</think>` outside one
    result_guard: bool = True  # end a row that writes `<result>` itself
    loop_window: NonNegativeInt = 64  # end a row once this many steps in a row repeat a cycle; 0: never


class EngineSettings(Settings):
    """These change speed and memory, never results."""

    max_batch: PositiveInt = 64
    prefill_chunk: PositiveInt = 1024  # prompt and result positions in one forward pass
    cache_tokens: PositiveInt | None = None  # default: half the free GPU memory, or 2 GiB on a CPU
    tool_threads: PositiveInt = 8
