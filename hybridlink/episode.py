"""An episode is a list of typed segments.

Ids are kept as they were sampled or tokenised. Nothing is ever rebuilt from an episode's text.
"""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from hybridlink.markup import END_LATENT, Call, FormatName
from tools.base import Status

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1

# No `</latent>` follows a span that the episode ended in (`cut`), or that is a team member's whole turn (`handed_on`).
ExitReason = Literal["anchor", "max_steps", "cut", "handed_on"]
EndReason = Literal[
    "eos",
    "stop",
    "budget",
    "context",
    "loop",
    "tool_cap",
    "max_turns",
    "handed_on",
    "invalid:environment",
    "invalid:fabricated_result",
    "invalid:observation_overflow",
    "invalid:prompt_overflow",
]


@dataclass(frozen=True)
class Prompt:
    """A prompt is a user's turn, with the chat template around it."""

    ids: list[int]
    text: str  # These are the user's words alone.
    opens_think: bool = False  # The template ends by opening a think block for the reply.
    agent: str = ""  # In a team, this names the member whose turn it is.
    format: FormatName = "paper"
    tools: tuple[dict[str, Any], ...] = field(default=(), compare=False)  # The prompt shows these JSON schemas.
    messages: tuple[dict[str, Any], ...] = field(default=(), compare=False)  # These hold more than `text`, if any.


@dataclass(frozen=True)
class Text:
    """The model chose these tokens, `<latent>` and the end token among them. Gold text has no log-probs."""

    ids: list[int]
    text: str
    logprobs: list[float] = field(default_factory=list)
    # A token's bit i is set if ANCHORS[i] could not be sampled, and the bit after those if no stop token could.
    logit_mask: list[int] = field(default_factory=list)
    policy_version: int = field(default=0, compare=False)  # In RL, the sampler's weights had taken this many steps.
    drafted: int = field(default=0, compare=False)  # This many of the tokens were accepted drafts, and cost no pass.


@dataclass(frozen=True)
class Thought:
    """A thought is a latent span and the `</latent>` that closes it.

    A generated thought has its vectors. A merged thought also has the tokens that they were made from, and a thought
    in SFT data has only tokens.
    """

    latents: Tensor | None = None  # [steps, hidden], on the CPU
    exit: ExitReason = "anchor"
    ids: list[int] = field(default_factory=list)
    chunks: list[int] = field(default_factory=list)  # Each step has this many of `ids`; if empty, each has one.
    # A merged thought has a log-prob and a mask for each chunk's first token, and for an exit that it chose. With the
    # paper's link and the `sampled` exit rule, there is a log-prob for each choice between a step and the exit.
    logprobs: list[float] = field(default_factory=list)
    logit_mask: list[int] = field(default_factory=list)
    policy_version: int = field(default=0, compare=False)  # This means what it does in `Text`.
    drafted: int = field(default=0, compare=False)  # This many steps, the exit among them, cost no pass.
    readings: tuple[str, ...] = field(default=(), compare=False)  # An `Agent` puts the text of each step here.

    @property
    def steps(self) -> int:
        return len(self.chunks or self.ids) if self.latents is None else len(self.latents)

    @property
    def merged(self) -> bool:
        """A thought is merged if the lookahead link generated it. Then `ids` say exactly what its vectors hold."""
        return bool(self.logit_mask)

    @property
    def chunk_ids(self) -> list[list[int]]:
        """These are the tokens of each step, if the thought has tokens."""
        tokens = iter(self.ids)
        return [[*itertools.islice(tokens, size)] for size in self.chunks or [1] * len(self.ids)]

    @property
    def closed(self) -> bool:
        return self.exit in ("anchor", "max_steps")

    @property
    def text(self) -> str:
        return END_LATENT if self.closed else ""


@dataclass(frozen=True)
class Observation:
    """An observation is a tool's output inside its `<result>` tags.

    In the chat format the ids are the template's, and the last observation of a round has those of all its results.
    """

    ids: list[int]
    text: str
    tool: str
    status: Status = "ok"
    call: Call | None = field(default=None, compare=False)
    opens_think: bool = False  # This means what it does in `Prompt`.


Segment = Prompt | Text | Thought | Observation
S = TypeVar("S", Prompt, Text, Thought, Observation)


@dataclass
class Episode:
    segments: list[Segment]
    end: EndReason | None = None  # This is why the last turn ended.
    reward: float | None = None  # The environment gave this reward.
    failure: str | None = None  # This says why the environment broke.
    # An `Agent` puts here what the last reply boxes, or else that reply. It is None if the reply was cut off.
    answer: str | None = field(default=None, compare=False)
    # Reward functions that need the environment's instance run beside it. Their results are here, by name.
    function_rewards: dict[str, Any] = field(default_factory=dict, compare=False)

    def of_type(self, kind: type[S]) -> Iterator[S]:
        return (segment for segment in self.segments if isinstance(segment, kind))

    @property
    def policy_version(self) -> int:
        """In RL, the weights that began the episode had taken this many steps."""
        return min((part.policy_version for part in self.segments if isinstance(part, Text | Thought)), default=0)

    def turns(self) -> list[Episode]:
        """Split the episode into turns, each starting with its prompt. Only the last has an end reason."""
        starts = [index for index, segment in enumerate(self.segments) if isinstance(segment, Prompt)]
        earlier = [Episode(self.segments[start:end]) for start, end in itertools.pairwise(starts)]
        return [*earlier, Episode(self.segments[starts[-1] :], self.end)]

    def last_turn(self) -> Episode:
        return self.turns()[-1]

    @property
    def agent(self) -> str:
        """In a team's episode, this names the member who starts it."""
        return next(self.of_type(Prompt)).agent

    @property
    def format(self) -> FormatName:
        return next(self.of_type(Prompt)).format

    @property
    def output(self) -> str:
        """This is the last turn as it reads, with tool results, and each span as `<latent></latent>`."""
        return "".join(segment.text for segment in self.last_turn().segments[1:])

    @property
    def completion_text(self) -> str:
        """This is `output` with every tool result emptied, which is all that a scorer may look at."""
        turn = self.last_turn().segments[1:]
        return "".join("<result></result>" if isinstance(part, Observation) else part.text for part in turn)

    @property
    def thoughts(self) -> list[str]:
        """An `Agent` gives each span's text here. It is exact for merged thoughts, and `audit` tests the others."""
        return ["".join(thought.readings) for thought in self.of_type(Thought)]

    @property
    def sampled_tokens(self) -> int:
        return sum(len(text.ids) for text in self.of_type(Text))

    @property
    def logprobs(self) -> list[float]:
        """These are the log-probs of everything that was sampled, in order. RL trains on them."""
        return [value for part in self.segments if isinstance(part, Text | Thought) for value in part.logprobs]

    @property
    def text_tokens(self) -> int:
        """This counts the sampled tokens, and the `</latent>` of each span."""
        return self.sampled_tokens + sum(thought.closed for thought in self.of_type(Thought))

    @property
    def latent_steps(self) -> int:
        return sum(thought.steps for thought in self.of_type(Thought))

    @property
    def merged_tokens(self) -> int:
        """This counts the tokens inside merged thoughts."""
        return sum(len(thought.ids) for thought in self.of_type(Thought) if thought.merged)

    @property
    def kv_positions(self) -> int:
        """This counts the generated positions in the KV cache. Budgets count these, and drafts do not change them."""
        return self.text_tokens + self.latent_steps

    @property
    def forward_passes(self) -> int:
        """The backbone makes one pass for each generated position, except for accepted drafts."""
        return self.kv_positions - sum(part.drafted for part in self.segments if isinstance(part, Text | Thought))

    @property
    def tool_calls(self) -> int:
        return sum(1 for _ in self.of_type(Observation))

    @property
    def length(self) -> int:
        """This counts all the episode's positions in the KV cache, with prompts and tool results."""
        given = sum(len(part.ids) for part in self.segments if isinstance(part, Prompt | Observation))
        return given + self.kv_positions

    def record(self) -> dict[str, Any]:
        """Return the episode as JSON, without ids and vectors."""
        team = {"agents": [turn._member_record() for turn in self.turns()]} if self.agent else {}
        return {
            "format_version": FORMAT_VERSION,
            "question": self.last_turn().segments[0].text,
            "output": self.output,
            "end_reason": self.end,
            "text_tokens": self.text_tokens,
            "latent_steps": self.latent_steps,
            "forward_passes": self.forward_passes,
            "kv_positions": self.kv_positions,
            "merged_tokens": self.merged_tokens,
            "tool_calls": self.tool_calls,
            "spans": [{"steps": thought.steps, "exit": thought.exit} for thought in self.of_type(Thought)],
            "calls": [{"tool": result.tool, "status": result.status} for result in self.of_type(Observation)],
            **team,
        }

    def _repr_html_(self) -> str:
        """Notebooks show an episode as this HTML."""
        cost = f"{self.text_tokens} text tokens + {self.latent_steps} latent steps; end: {self.end}"
        return f'<div style="white-space: pre-wrap">{"".join(map(_html, self.segments))}</div><small>{cost}</small>'

    def _member_record(self) -> dict[str, Any]:
        counts = {"text_tokens": self.text_tokens, "latent_steps": self.latent_steps}
        return {"name": self.agent, "prompt": self.segments[0].text, "output": self.output, **counts}


def _html(segment: Segment) -> str:
    text = html.escape(segment.text)
    if isinstance(segment, Prompt):
        return f"<p><b>{text}</b></p>"
    if isinstance(segment, Thought):
        steps = segment.readings or [f"[{segment.steps} steps]"]
        return "".join(f'<mark style="margin: 1px">{html.escape(step)}</mark>' for step in steps) + text
    return f"<code>{text}</code>" if isinstance(segment, Observation) else text
