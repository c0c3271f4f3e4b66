"""A `Sequence` is one turn being generated, and applies the mode rules. A back end supplies its tokens and vectors."""

import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from enum import Enum
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hybridlink import markup
from hybridlink.config.generation import DraftSource, Rules, Sampling, Span
from hybridlink.episode import EndReason, Episode, ExitReason, Prompt, Segment
from hybridlink.model.formats import format_of
from hybridlink.model.renderer import Renderer
from rollout.engine.call_limits import CallLimits
from rollout.engine.kv_store import KVSlice
from rollout.engine.recording import Recording
from rollout.engine.repetition import LoopDetector
from rollout.engine.states import STOPPED, State, StateMaker
from tools.base import ToolResult

_TAIL = 16  # This many tokens hold the longest tag, even at one character each.
_TAG_ENDS = WeakKeyDictionary[Renderer, dict[int, bool]]()  # This caches whether a token has a ">" in it.

# The audit's hook takes a team member's name, if any, and a finished span's vectors, and returns their replacement.
Rewrite = Callable[[str, Tensor], Tensor]
Round = tuple[tuple[markup.Call, ToolResult | None], ...]  # These calls were made together. None is a missing result.


class Mode(Enum):
    TEXT = "text"
    LATENT = "latent"
    WAITING = "waiting"  # The sequence waits for a tool's result.
    DONE = "done"


# Every step tests these for every sequence, and looking up an enum's member takes ten times as long as a global.
_TEXT, _LATENT = Mode.TEXT, Mode.LATENT


@dataclass(frozen=True)
class LatentTurn:
    """Such a turn is only a number of latent steps after the prompt, with no marker before or after them."""

    steps: int
    step: Callable[[Tensor], Tensor]  # It maps hidden states [rows, hidden] to the inputs that follow them.
    slice_from: int | None = None  # When the turn ends, its KV cache is copied from this position on.


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    rules: Rules = field(default_factory=Rules)
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    history: tuple[Segment, ...] = ()  # These are the earlier turns of a conversation.
    rewrite: Rewrite | None = None
    past: KVSlice | None = None  # These keys and values come before all else, and cannot be computed again.
    latent_turn: LatentTurn | None = None
    uses_tools: bool = True
    stop: tuple[str, ...] = ()  # Outside a think block, each string ends the turn. The episode keeps it.
    frequency_penalty: float = 0.0  # A token's logit loses this for each time that the turn's text has it.
    presence_penalty: float = 0.0  # A token's logit loses this once if the turn's text has it.
    top_logprobs: int = 0  # `Sequence.top_logprobs` records this many alternatives for each text token.
    # This hook is called before each sampled token, and returns a mask [vocabulary] of the tokens that may come.
    allowed_tokens: Callable[["Sequence"], Tensor | None] | None = None
    round: Round = ()  # To resume a paused sequence, pass its round here and its segments as the history.

    @property
    def needs_logits(self) -> bool:
        """Tell whether the host has to change or read the logits at every token."""
        return bool(self.frequency_penalty or self.presence_penalty or self.top_logprobs or self.allowed_tokens)


class Sequence(Recording):
    def __init__(
        self,
        request: Request,
        renderer: Renderer,
        span: Span,
        tools: Collection[str],
        context: int,
        confidence: float | None = None,
        draft: DraftSource = "none",
        untrained_anchors: Collection[str] = (),
    ) -> None:
        """With a `confidence`, spans are merged thoughts. The `untrained_anchors` are never sampled."""
        self.request, self.rules = request, request.rules
        self.span, self.confidence, self.draft = span, confidence, draft
        self._ends_a_tag = _TAG_ENDS.setdefault(renderer, {})
        self.rng = random.Random(request.seed)
        self.seed = self.rng.getrandbits(52)  # The sampler hashes this with a position. It is exact in fp64.
        make = StateMaker(request.sampling, self.seed, confidence, renderer.size, request.needs_logits)
        self.text_states = [make.text(self.rules, in_think, untrained_anchors) for in_think in (False, True)]
        self._span_states = [make.span(span, may_exit, bool(request.latent_turn)) for may_exit in (False, True)]
        self.mode = Mode.LATENT if request.latent_turn else Mode.WAITING if request.round else Mode.TEXT
        # This is true once a latent-only turn has all its steps. It ends when the last is in the KV cache.
        self.thought_out = bool(request.latent_turn and not request.latent_turn.steps)
        self.kv_slice: KVSlice | None = None
        self.stale = False  # A rewrite has changed inputs that the KV cache already holds.
        self.end: EndReason | None = None
        self.error: Exception | None = None  # A sequence that failed has an error in place of an end reason.
        self._asked = [call for call, _ in request.round]
        self._results = [result for _, result in request.round]
        self._tools = tools if request.uses_tools else ()
        inherited = request.past.length if request.past else 0
        self.position_shift = request.past.end - inherited if request.past else 0  # Add it to an index of `ids`.
        self._context = min(context, self.rules.max_context or context) - max(self.position_shift, 0)
        self.top_logprobs: list[dict[int, float]] = []  # Each text token has an entry, if the request asks for them.
        first = next(Episode([*request.history, request.prompt]).of_type(Prompt))  # It sets the format of all turns.
        self.format, self._schemas = format_of(renderer, first.format, self.rules.chat_template_kwargs), first.tools
        prompt = request.prompt if request.prompt is first else replace(request.prompt, format=first.format)
        super().__init__([*request.history, prompt], renderer, inherited)

        self.in_think = request.prompt.opens_think
        self._round: list[int] = []  # These are the text tokens since the last tool result, without anchors.
        self._reply = 0  # The tokens after the think block begin at this index of `_round`.
        self._call_limits = CallLimits(self.rules)
        self._budget_end = len(self.ids) + self.rules.budget  # At this length of `ids`, the budget is used up.
        self.max_length = min(self._budget_end, self._context)
        self._loops = LoopDetector(self.rules.loop_window)
        if len(self.ids) >= self._context:
            self._finish("invalid:prompt_overflow")

    @property
    def room(self) -> int:
        """The turn may still take this many positions."""
        return self.max_length - len(self.ids)

    @property
    def logit_mask(self) -> int:
        """This bit set names the anchors and stop tokens that may not be sampled next."""
        return self.state().logit_mask

    @property
    def may_exit(self) -> bool:
        return self.state().may_exit

    @property
    def is_merging(self) -> bool:
        """Tell whether the next step is a merged one, which `append_chunk` takes."""
        return self.state().merges

    @property
    def samples_token(self) -> bool:
        """Tell whether the next step samples a token under the request's settings."""
        return self.mode is _TEXT or self.is_merging

    def state(self, ahead: int = 0) -> State:
        """Return the state now, or after `ahead` more steps if none of them is an anchor or ends the mode."""
        if self.mode is _TEXT:
            return self.text_states[self.in_think]
        if self.mode is _LATENT:
            return self._span_states[len(self._vectors) + ahead >= self.span.min_steps]
        return STOPPED

    @property
    def call_openers(self) -> list[str]:
        """A call begins with one of these strings."""
        return self.format.openers if self._tools else []

    @property
    def calls(self) -> list[markup.Call]:
        """A waiting sequence waits for these calls. `observe` answers them in this order."""
        return [call for call, result in zip(self._asked, self._results, strict=True) if result is None]

    @property
    def call(self) -> markup.Call | None:
        return next(iter(self.calls), None)

    @property
    def round(self) -> Round:
        return (*zip(self._asked, self._results, strict=True),)

    def episode(self) -> Episode:
        """Return what has been generated so far, or raise the error of a sequence that failed."""
        if self.error:
            raise self.error
        return Episode([*self.segments, *self._decoded_text()], self.end)

    def follow_up(self, message: str) -> Prompt:
        """Render the user's message that follows this finished turn."""
        return self.format.renderer.follow_up(message, self.ids[-1])

    def fail(self, error: Exception) -> None:
        """End this sequence alone. Whoever asks for its episode gets the error."""
        self.mode, self.error = Mode.DONE, error

    def pause(self) -> None:
        """End a waiting sequence without an end reason. Any number of requests may go on from its `round`."""
        self._close_text()
        self.mode = Mode.DONE

    def forbid_calls(self) -> None:
        """Treat the rest of this turn as text, even where it looks like a tool call."""
        self._tools = ()

    def append_token(self, token: int, logprob: float, drafted: bool = False) -> None:
        """Take a text step. A `drafted` token was verified in the pass of the token before it."""
        text, renderer = self.open_text, self.renderer
        self._drafted += drafted
        text.ids.append(token)
        text.logprobs.append(logprob)
        text.logit_mask.append(self.text_states[self.in_think].logit_mask)
        self._take(token)
        if token in renderer.stop_ids:
            return self._end_round(token)
        if token in (renderer.think, renderer.end_think):
            self.in_think, self._reply = token == renderer.think, len(self._round)
        elif token == renderer.latent:
            self._close_text()
            self._loops.open_span()
            self.mode = Mode.LATENT
        else:
            self._round.append(token)
            if (thinking := renderer.channel_switch(self._round)) is not None:
                self.in_think, self._reply = thinking, len(self._round)
        if self._loops.token(token):
            return self._finish("loop")
        if self.request.stop and not self.in_think and self._wrote_a_stop():
            return self._finish("stop")
        if self._within_limits() and self._tools and self.mode is _TEXT:
            self._watch_for_tags(token)

    def append_chunk(self, chunk: list[int], logprob: float, latent: Tensor, drafted: bool = False) -> None:
        """Take a merged step. The LM head sampled `chunk[0]` with `logprob`, and the link wrote the other tokens.

        If that first token is `</latent>`, it ends the span, and the rest and `latent` are ignored.
        """
        self._drafted += drafted
        thought = self._thought
        thought.logit_mask.append(self.state().logit_mask)
        thought.logprobs.append(logprob)
        if chunk[0] == self.renderer.end_latent:
            return self.exit_span()
        thought.ids.extend(chunk)
        thought.chunks.append(len(chunk))
        self.tokens.fromlist(chunk)
        self._latent_step(latent, any(map(self._loops.token, chunk)))

    def think(self, latent: Tensor) -> None:
        """Take a latent step that has no tokens, as the paper's link and latent-only turns make them."""
        self._latent_step(latent, looping=self._loops.latent(latent))

    def hand_off(self) -> None:
        """End a latent-only turn."""
        self._close_thought("handed_on")
        self.mode, self.end = Mode.DONE, "handed_on"

    def exit_span(self, reason: ExitReason = "anchor") -> None:
        self._rewrite_span()
        self._close_thought(reason)
        self._take(self.renderer.end_latent)
        self.mode = Mode.TEXT
        self._within_limits()

    def observe(self, result: ToolResult) -> None:
        """Take the result of `call`. The sequence goes on when all its calls have their results."""
        self._results[self._results.index(None)] = result
        self._resume()

    def _latent_step(self, latent: Tensor, looping: bool) -> None:
        self._vectors.append(latent)
        self.latents[len(self.ids)] = latent
        self.ids.append(-1)
        if looping:
            self._finish("loop")
        elif not self._within_limits():
            return
        elif latent_turn := self.request.latent_turn:
            self.thought_out = len(self._vectors) == latent_turn.steps
            if self.thought_out:
                self._rewrite_span()
        elif len(self._vectors) == self.span.max_steps:
            self.exit_span("max_steps")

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
        self.tokens.extend(ids)
        self._extend_budget(0 if self.rules.count_tool_tokens else len(ids))
        self.mode, self._round, self._reply, self.in_think = Mode.TEXT, [], 0, observations[-1].opens_think
        self._within_limits()

    def _wrote_a_stop(self) -> bool:
        longest = max(len(stop.encode(errors="replace")) for stop in self.request.stop)  # A token has a byte or more.
        tail = self.renderer.decode(self._round[max(self._reply, len(self._round) - longest - 1) :])
        return any(stop and stop in tail for stop in self.request.stop)

    def _watch_for_tags(self, token: int) -> None:
        if token not in self._ends_a_tag:
            self._ends_a_tag[token] = ">" in self.renderer.decode([token])
        if not self._ends_a_tag[token]:
            return
        tail = self.renderer.decode(self._round[-_TAIL:])
        tags = [f"</{tag}>" for tag in self.format.call_tags]
        tags += [markup.RESULT] if tags and self.rules.result_guard else []
        tag = min((tag for tag in tags if tag in tail), key=tail.index, default=None)
        if tag == markup.RESULT:
            self._finish("invalid:fabricated_result")
        elif tag:
            self._start_calls(self.format.read(self.renderer.decode(self._round), tag, self._schemas))

    def _end_round(self, token: int) -> None:
        """Handle a stop token. In the chat format, a round's calls come before it."""
        calls = []
        if self._tools and not self.in_think:
            words, ending = self._round[self._reply :], self.renderer.tokenizer.convert_ids_to_tokens(token)
            calls = self.format.read(self.renderer.decode(words), ending, self._schemas)
        if not calls:
            self._finish("eos")
        elif self._within_limits():
            self._start_calls(calls)

    def _start_calls(self, calls: list[markup.Call]) -> None:
        results = self._call_limits.admit(calls, self._tools)
        if isinstance(results, str):
            return self._finish(results)
        self.mode, self._asked, self._results = Mode.WAITING, calls, results
        self._resume()

    def _rewrite_span(self) -> None:
        """Replace the span's vectors by the audit's, as far as they fit the context."""
        if self.request.rewrite and (steps := len(self._vectors)):
            latents, self.stale = self.request.rewrite(self.request.prompt.agent, torch.stack(self._vectors)), True
            self._replace_span(latents[: self._context - (len(self.ids) - steps) - 1])
            self._extend_budget(len(self._vectors) - steps)

    def _extend_budget(self, positions: int) -> None:
        self._budget_end += positions
        self.max_length = min(self._budget_end, self._context)

    def _within_limits(self) -> bool:
        """End the turn if it has no room left."""
        if len(self.ids) < self.max_length:
            return True
        self._finish("budget" if len(self.ids) >= self._budget_end else "context")
        return False

    def _finish(self, reason: EndReason) -> None:
        if self.mode is Mode.LATENT:
            self._close_thought("cut")
        self._close_text()
        self.mode, self.end = Mode.DONE, reason
