"""The mode rules. A `Sequence` is one turn being generated; a back end only supplies its tokens and vectors."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from enum import Enum

import torch
from torch import Tensor

from hybridlink import markup
from hybridlink.config.generation import Rules, Sampling, Span
from hybridlink.episode import EndReason, Episode, ExitReason, Prompt, Segment, Text, Thought
from hybridlink.model.formats import format_of
from hybridlink.model.layout import lay_out
from hybridlink.model.renderer import Renderer
from rollout.engine.kv_store import KVSlice
from rollout.engine.repetition import LoopDetector
from tools.base import ToolResult

_THINK, _END_THINK, _LATENT, _END_LATENT = (1 << index for index in range(len(markup.ANCHORS)))
_TAIL = 16  # tokens that can hold the longest tag, one character each
_CAP_NOTICE = "No more calls to this tool are allowed. Answer with what you have."

# For the audit: from a team member's name, if any, and a finished span's vectors, to those that take their place.
Rewrite = Callable[[str, Tensor], Tensor]
Round = tuple[tuple[markup.Call, ToolResult | None], ...]  # calls made together, and the results that they have


class Mode(Enum):
    TEXT = "text"
    LATENT = "latent"
    WAITING = "waiting"  # on a tool
    DONE = "done"


@dataclass(frozen=True)
class LatentTurn:
    """A turn that is only thought: so many latent steps after the prompt, with no marker before or after."""

    steps: int
    step: Callable[[Tensor], Tensor]  # from hidden states to the inputs that follow them
    slice_from: int | None = None  # when it ends, copy its memory from this place on


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    rules: Rules = field(default_factory=Rules)
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    history: tuple[Segment, ...] = ()  # the earlier turns of a conversation
    rewrite: Rewrite | None = None
    past: KVSlice | None = None  # memory that comes before all else, and cannot be computed again
    latent_turn: LatentTurn | None = None
    uses_tools: bool = True
    stop: tuple[str, ...] = ()  # outside a think block, each ends the turn; the episode keeps it
    frequency_penalty: float = 0.0  # taken from a token's logit for each time that the turn has sampled it
    presence_penalty: float = 0.0  # taken from it once
    top_logprobs: int = 0  # alternatives that `Sequence.top_logprobs` records at each token
    allowed_tokens: Callable[["Sequence"], Tensor | None] | None = None  # before each token: [vocabulary] of bool
    round: Round = ()  # of a paused sequence, whose segments are the history; this one starts by waiting as that did

    @property
    def needs_logits(self) -> bool:
        """Whether it asks for something that only `rollout.engine.sampler` does."""
        return bool(self.frequency_penalty or self.presence_penalty or self.top_logprobs or self.allowed_tokens)


class Sequence:
    def __init__(self, request: Request, renderer: Renderer, span: Span, tools: Collection[str], context: int) -> None:
        self.request, self.rules, self.renderer = request, request.rules, renderer
        self.span = span
        self.rng = random.Random(request.seed)
        self.mode = Mode.LATENT if request.latent_turn else Mode.WAITING if request.round else Mode.TEXT
        # A latent-only turn has all its steps, and ends once the last is in the KV cache.
        self.thought_out = bool(request.latent_turn and not request.latent_turn.steps)
        self.kv_slice: KVSlice | None = None
        self.stale = False  # the ids have changed where the KV cache already holds them
        self.end: EndReason | None = None
        self.error: Exception | None = None  # why it is done without an end
        self._asked = [call for call, _ in request.round]  # the calls of this round, and their results so far
        self._results = [result for _, result in request.round]
        self._tools = tools if request.uses_tools else ()
        inherited = request.past.length if request.past else 0
        self.position_shift = request.past.end - inherited if request.past else 0  # from an index of `ids`
        self._context = min(context, self.rules.max_context or context) - max(self.position_shift, 0)
        self.top_logprobs: list[dict[int, float]] = []  # for each token of the turn, if the request asks for them
        first = next(Episode([*request.history, request.prompt]).of_type(Prompt))  # it decides for all turns
        self.format, self._schemas = format_of(renderer, first.format), first.tools
        prompt = request.prompt if request.prompt is first else replace(request.prompt, format=first.format)
        self.segments: list[Segment] = [*request.history, prompt]  # those that are complete

        # Everything so far as model input: -1 stands for the vector that `latents` holds at that position, or for
        # a position of the request's past.
        layout = lay_out([Episode(self.segments)], renderer.end_latent)
        self.ids: list[int] = [-1] * inherited + layout.ids.tolist()
        positions = ((layout.ids < 0).nonzero().flatten() + inherited).tolist()
        self.latents: dict[int, Tensor] = (
            {} if layout.latents is None else dict(zip(positions, layout.latents, strict=True))
        )

        self._turn = len(self.segments)
        self.in_think = request.prompt.opens_think
        self._text = Text([], "")  # the open segment
        self._thought: list[Tensor] = []
        self._choices: list[float] = []  # log-probs of the open span's sampled choices
        self._round: list[int] = []  # words sampled since the last result; anchors are not words
        self._reply = 0  # where those begin that follow the think block
        self._calls: Counter[str] = Counter()
        self._rounds = 1
        self._spent = 0
        self._loops = LoopDetector(self.rules.loop_window)
        if len(self.ids) >= self._context:
            self._finish("invalid:prompt_overflow")

    @property
    def room(self) -> int:
        """Positions that the turn may still take."""
        return min(self.rules.budget - self._spent, self._context - len(self.ids))

    @property
    def logit_mask(self) -> int:
        """The anchors that may not be sampled next, as a bit set."""
        logit_mask = _END_LATENT
        if self.rules.text_only or not self.in_think:
            logit_mask |= _LATENT
        if self.rules.think_guard:
            logit_mask |= _THINK if self.in_think else _END_THINK
        return logit_mask

    @property
    def may_exit(self) -> bool:
        return not self.request.latent_turn and len(self._thought) >= self.span.min_steps

    @property
    def stop_tags(self) -> list[str]:
        """Text that ends a text segment."""
        tags = [f"</{tag}>" for tag in self.format.call_tags] if self._tools else []
        return [*tags, markup.RESULT] if tags and self.rules.result_guard else tags

    @property
    def call_openers(self) -> list[str]:
        """Text with which a call begins."""
        return self.format.openers if self._tools else []

    @property
    def calls(self) -> list[markup.Call]:
        """What a waiting sequence waits for. `observe` answers them in this order."""
        return [call for call, result in zip(self._asked, self._results, strict=True) if result is None]

    @property
    def call(self) -> markup.Call | None:
        return next(iter(self.calls), None)

    @property
    def round(self) -> Round:
        return (*zip(self._asked, self._results, strict=True),)

    @property
    def open_text(self) -> Text:
        """The tokens that follow the last complete segment, not yet decoded."""
        return self._text

    @property
    def open_ids(self) -> list[int]:
        return self._text.ids

    def episode(self) -> Episode:
        """What has been generated so far. Raises the error of a sequence that failed."""
        if self.error:
            raise self.error
        return Episode([*self.segments, *self._open_text()], self.end)

    def token_counts(self) -> Counter[int]:
        """How often this turn has sampled each token."""
        texts = [*(part for part in self.segments[self._turn :] if isinstance(part, Text)), self._text]
        return Counter(itertools.chain.from_iterable(text.ids for text in texts))

    def fail(self, error: Exception) -> None:
        """End this sequence alone. Whoever asks for its episode gets the error."""
        self.mode, self.error = Mode.DONE, error

    def pause(self) -> None:
        """End a waiting sequence without an end reason. Any number of requests may go on from its `round`."""
        self._close_text()
        self.mode = Mode.DONE

    def append_token(self, token: int, logprob: float) -> None:
        self._text.ids.append(token)
        self._text.logprobs.append(logprob)
        self._text.logit_mask.append(self.logit_mask)
        self._take(token)
        if token in self.renderer.stop_ids:
            return self._end_round(token)
        if token in (self.renderer.think, self.renderer.end_think):
            self.in_think, self._reply = token == self.renderer.think, len(self._round)
        elif token == self.renderer.latent:
            self._close_text()
            self.mode = Mode.LATENT
        else:
            self._round.append(token)
        if self._loops.token(token):
            return self._finish("loop")
        if self.request.stop and not self.in_think and self._wrote_a_stop():
            return self._finish("stop")
        if self._within_limits() and self.mode is Mode.TEXT and self._tools:
            self._watch_for_tags(token)

    def think(self, latent: Tensor) -> None:
        self._thought.append(latent)
        self.latents[len(self.ids)] = latent
        self._take(-1)
        if self._loops.latent(latent):
            self._finish("loop")
        elif not self._within_limits():
            return
        elif latent_turn := self.request.latent_turn:
            self.thought_out = len(self._thought) == latent_turn.steps
            if self.thought_out:
                self._rewrite_span()
        elif len(self._thought) == self.span.max_steps:
            self.exit_span("max_steps")

    def hand_off(self) -> None:
        """End a latent-only turn."""
        self._close_thought("handed_on")
        self.mode, self.end = Mode.DONE, "handed_on"

    def choose_exit(self, exit_logprob: float, step_logprob: float) -> bool:
        leaves = math.exp(exit_logprob) > (self.rng.random() if self.request.sampling.temperature else 0.5)
        self.record_choice(exit_logprob if leaves else step_logprob)
        return leaves

    def record_choice(self, logprob: float) -> None:
        """The log-prob of a sampled choice to go on or to exit, before the step or the exit that follows it."""
        self._choices.append(logprob)

    def exit_span(self, reason: ExitReason = "anchor") -> None:
        self._rewrite_span()
        self._close_thought(reason)
        self._take(self.renderer.end_latent)
        self.mode = Mode.TEXT
        self._within_limits()

    def observe(self, result: ToolResult) -> None:
        """The result of `call`. The sequence goes on when it has those of all its calls."""
        self._results[self._results.index(None)] = result
        self._resume()

    def _resume(self) -> None:
        if self.calls:
            return
        observations = self.format.observations(self._asked, [*filter(None, self._results)], self.ids[-1])
        ids = [token for observation in observations for token in observation.ids]
        if len(self.ids) + len(ids) >= self._context:
            return self._finish("invalid:observation_overflow")
        self._close_text()
        self.segments += observations
        self.ids += ids
        self._spent += len(ids) * self.rules.count_tool_tokens
        self.mode, self._round, self._reply, self.in_think = Mode.TEXT, [], 0, observations[-1].opens_think
        self._within_limits()

    def _wrote_a_stop(self) -> bool:
        longest = max(len(stop.encode(errors="replace")) for stop in self.request.stop)  # a token has a byte or more
        tail = self.renderer.decode(self._round[max(self._reply, len(self._round) - longest - 1) :])
        return any(stop and stop in tail for stop in self.request.stop)

    def _watch_for_tags(self, token: int) -> None:
        if ">" not in self.renderer.decode([token]):
            return
        tail = self.renderer.decode(self._round[-_TAIL:])
        tag = min((tag for tag in self.stop_tags if tag in tail), key=tail.index, default=None)
        if tag == markup.RESULT:
            self._finish("invalid:fabricated_result")
        elif tag:
            self._start_calls(self.format.read(self.renderer.decode(self._round), tag, self._schemas))

    def _end_round(self, token: int) -> None:
        """At an end token. In the chat format, the calls come before it."""
        calls = []
        if self._tools and not self.in_think:
            words, ending = self._round[self._reply :], self.renderer.tokenizer.convert_ids_to_tokens(token)
            calls = self.format.read(self.renderer.decode(words), ending, self._schemas)
        if not calls:
            self._finish("eos")
        elif self._within_limits():
            self._start_calls(calls)

    def _start_calls(self, calls: list[markup.Call]) -> None:
        rules, results = self.rules, list[ToolResult | None]()
        for call in calls:
            capped = self._calls.total() >= rules.max_tool_calls
            capped |= self._calls[call.tool] >= rules.max_calls_per_tool.get(call.tool, rules.max_tool_calls)
            if capped and rules.at_tool_cap == "end":
                return self._finish("tool_cap")
            self._calls[call.tool] += 1
            refusal = _CAP_NOTICE if capped else call.problem
            if not refusal and call.tool not in self._tools:
                refusal = f"There is no such tool. The tools are: {', '.join(self._tools)}."
            results.append(ToolResult(refusal, "error") if refusal else None)
        if self._rounds >= rules.max_turns:
            return self._finish("max_turns")
        self._rounds += 1
        self.mode, self._asked, self._results = Mode.WAITING, calls, results
        self._resume()

    def _rewrite_span(self) -> None:
        if not (self.request.rewrite and self._thought):
            return
        latents, self.stale = self.request.rewrite(self.request.prompt.agent, torch.stack(self._thought)), True
        start = len(self.ids) - len(self._thought)
        self._thought, self._choices = [*latents[: self._context - start - 1]], []
        self.ids[start:] = [-1] * len(self._thought)
        self.latents = {position: latent for position, latent in self.latents.items() if position < start}
        self.latents |= enumerate(self._thought, start)

    def _take(self, token: int) -> None:
        self.ids.append(token)
        self._spent += 1

    def _within_limits(self) -> bool:
        if self.room <= 0:
            self._finish("budget" if self._spent >= self.rules.budget else "context")
        return self.mode is not Mode.DONE

    def _open_text(self) -> list[Text]:
        text = self._text
        if not text.ids:
            return []
        return [Text([*text.ids], self.renderer.decode(text.ids), [*text.logprobs], [*text.logit_mask])]

    def _close_text(self) -> None:
        self.segments += self._open_text()
        self._text = Text([], "")

    def _close_thought(self, reason: ExitReason) -> None:
        latents = torch.stack(self._thought) if self._thought else None
        self.segments.append(Thought(latents, reason, logprobs=self._choices))
        self._thought, self._choices = [], []

    def _finish(self, reason: EndReason) -> None:
        self._close_text()
        if self.mode is Mode.LATENT:
            self._close_thought("cut")
        self.mode, self.end = Mode.DONE, reason
