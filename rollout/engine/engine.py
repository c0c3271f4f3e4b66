"""The engine only generates. A sequence stops at a call, and goes on from its KV cache when it has the observation."""

import functools
from collections.abc import Collection, Mapping

from hybridlink.config.generation import EngineSettings, Rules, Span
from hybridlink.errors import InputError
from hybridlink.model.hybrid import AgentConfig, HybridModel
from rollout.engine.backend import Backend, LocalBackend
from rollout.engine.sequence import Mode, Request, Sequence


class Engine:
    def __init__(
        self, model: HybridModel, settings: EngineSettings, hf: LocalBackend | None, backend: Backend | None = None
    ) -> None:
        """`hf` takes the modes that `backend` leaves."""
        self.model, self.settings, self.hf, self.backend = model, settings, hf, backend
        self._backends: list[Backend] = [one for one in (hf, backend) if one]
        self.active: list[Sequence] = []  # oldest first
        self._kept: set[Sequence] = set()  # those whose KV cache outlasts their turn

    @property
    def positions_computed(self) -> int:
        return self.hf.positions_computed if self.hf else 0

    @property
    def batches_computed(self) -> int:
        return self.hf.batches_computed if self.hf else 0

    @property
    def cached(self) -> Mapping[Sequence, int]:
        """The positions that the hf back end holds for each sequence."""
        return self.hf.cached if self.hf else {}

    def add(
        self, request: Request, tools: Collection[str] = (), keep: bool = False, after: Sequence | None = None
    ) -> Sequence:
        """At a call of one of `tools`, the sequence is `WAITING` until its `observe` gets the result.

        `keep` holds on to the KV cache when the turn ends, for a request that comes `after` it.
        """
        if self.model.link is None and not request.rules.text_only:
            raise InputError("this model has no HybridLink, so it cannot think latently; run it as text only")
        if request.needs_logits and self.backend and Mode.TEXT in self.backend.modes:
            raise InputError("frequency and presence penalties, top log-probs and logit masks need the hf back end")
        context = min(backend.context for backend in self._backends)
        sequence = Sequence(request, self.model.renderer, self.span_for(request.rules), tools, context)
        if after:
            if self.hf and sequence.mode is not Mode.DONE:
                self.hf.hand_over(after, sequence)
            self.drop(after)
        if sequence.mode is not Mode.DONE:
            self.active.append(sequence)
            self._kept.update([sequence] * keep)
        return sequence

    def advance(self) -> None:
        """At most one forward pass of each back end."""
        if self.hf and self.backend:  # side by side, so that neither waits for the other
            self.hf.step(self._ready(self.hf), functools.partial(self._step, self.backend))
        else:
            self._step(self._backends[0])
        for sequence in [sequence for sequence in self.active if sequence.mode is Mode.DONE]:
            if sequence in self._kept and not sequence.error:
                self.active.remove(sequence)
            else:
                self.drop(sequence)

    def span_for(self, rules: Rules) -> Span:
        return rules.span.applied_to((self.model.agent_config or AgentConfig()).span)

    def drop(self, sequence: Sequence) -> None:
        """Stop a sequence if it is running, and free its KV cache."""
        self.active = [other for other in self.active if other is not sequence]
        self._kept.discard(sequence)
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

    def _ready(self, backend: Backend) -> list[Sequence]:
        modes = backend.modes
        return [sequence for sequence in self.active if sequence.mode in modes]

    def _step(self, backend: Backend) -> None:
        backend.step(self._ready(backend))
