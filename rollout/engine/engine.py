"""The engine only generates. A sequence stops at a call, and goes on from its KV cache when it has the observation."""

import functools
from collections.abc import Collection, Mapping

from hybridlink.config.generation import DraftSource, EngineSettings, Rules, Span
from hybridlink.errors import InputError
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.backbone import cache_obstacle
from hybridlink.model.hybrid import HybridModel
from rollout.engine.backend import Backend, LocalBackend
from rollout.engine.sequence import Mode, Request, Sequence


class Engine:
    def __init__(
        self, model: HybridModel, settings: EngineSettings, hf: LocalBackend | None, backend: Backend | None = None
    ) -> None:
        """`hf` takes the modes that `backend` leaves."""
        self.model, self.settings, self.hf, self.backend = model, settings, hf, backend
        self._backends: list[Backend] = [*filter(None, (hf, backend))]
        self.active: list[Sequence] = []  # The oldest comes first.
        self.kept: set[Sequence] = set()  # The KV cache of these outlasts their turn.

    @property
    def positions_computed(self) -> int:
        return self.hf.positions_computed if self.hf else 0

    @property
    def batches_computed(self) -> int:
        return self.hf.batches_computed if self.hf else 0

    @property
    def cached(self) -> Mapping[Sequence, int]:
        """The hf back end holds this many positions for each sequence."""
        return self.hf.cached if self.hf else {}

    def add(
        self, request: Request, tools: Collection[str] = (), keep: bool = False, after: Sequence | None = None
    ) -> Sequence:
        """Start a turn. At a call of one of `tools`, its sequence is `WAITING` until `observe` gets the result.

        `keep` holds on to the KV cache when the turn ends, for a request that comes `after` it.
        """
        model, rules = self.model, request.rules
        if model.link is None and not rules.text_only:
            raise InputError("this model has no HybridLink, so it cannot think latently; run it as text only")
        sequence = Sequence(
            request,
            model.renderer,
            self.span_for(rules),
            tools,
            context=min(backend.context for backend in self._backends),
            confidence=self._confidence_for(rules),
            draft=self.draft_for(rules),
            untrained_anchors=model.agent_config.untrained_anchors if model.agent_config else (),
        )
        if after:
            if self.hf and sequence.mode is not Mode.DONE:
                self.hf.hand_over(after, sequence)
            self.drop(after)
        if sequence.mode is not Mode.DONE:
            self.active.append(sequence)
            self.kept.update([sequence] * keep)
        return sequence

    def advance(self) -> None:
        """Run at most one forward pass of each back end."""
        if self.hf and self.backend:  # They run side by side, so that neither waits for the other.
            self.hf.step(self._ready(self.hf), functools.partial(self._step, self.backend))
        else:
            self._step(self._backends[0])
        done = Mode.DONE
        for sequence in [sequence for sequence in self.active if sequence.mode is done]:
            if sequence in self.kept and not sequence.error:
                self.active.remove(sequence)
            else:
                self.drop(sequence)

    def span_for(self, rules: Rules) -> Span:
        return rules.span.applied_to((self.model.agent_config or AgentConfig()).span)

    def draft_for(self, rules: Rules) -> DraftSource:
        """Return where a request's drafts come from. A source that it names and that cannot work is refused."""
        if self.backend and Mode.TEXT in self.backend.modes:
            obstacle: str | None = "only the hf back end has speculative decoding"
        elif rules.draft != "ngram" and not self.model.lookahead:
            obstacle = "this model has no lookahead link; `ngram` needs none"
        else:
            obstacle = cache_obstacle(self.model.config)
        if obstacle and rules.draft not in (None, "none"):
            raise InputError(f"draft: {rules.draft} cannot be used: {obstacle}")
        return "none" if obstacle else rules.draft or "link"

    def drop(self, sequence: Sequence) -> None:
        """Stop a sequence if it is running, and free its KV cache."""
        self.active = [other for other in self.active if other is not sequence]
        self.kept.discard(sequence)
        for backend in self._backends:
            backend.cancel(sequence)

    def reset_cache(self) -> None:
        """Forget what hf has computed, as is needed when the weights change. Running sequences go on."""
        if self.hf:
            self.hf.reset_cache()

    def sleep(self) -> None:
        """Give back hf's KV cache and CUDA graphs. The weights may then move; all is rebuilt when it is needed."""
        if self.hf:
            self.hf.sleep()

    def _confidence_for(self, rules: Rules) -> float | None:
        agent_config = self.model.agent_config
        if not (agent_config and agent_config.lookahead):
            if rules.confidence is not None:
                raise InputError("confidence: this model has no lookahead link, so it merges no thoughts")
            return None
        if agent_config.text_only and not rules.text_only:
            raise InputError("this model's lookahead link was trained only to draft; run it as text only")
        return agent_config.confidence if rules.confidence is None else rules.confidence

    def _ready(self, backend: Backend) -> list[Sequence]:
        modes = backend.modes
        return [sequence for sequence in self.active if sequence.mode in modes]

    def _step(self, backend: Backend) -> None:
        backend.step(self._ready(backend))
