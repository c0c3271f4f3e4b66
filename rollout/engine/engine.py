"""The decode loop: it takes requests in, and has the back ends advance their sequences."""

import functools
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from hybridlink.config.generation import EngineSettings, Rules, Span
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.model.hybrid import AgentConfig, HybridModel
from rollout.backends.hf import HfBackend
from rollout.engine.backend import Backend
from rollout.engine.sequence import Mode, Request, Sequence
from tools.base import Tool, ToolResult

# Submits requests, yields the sequences that it waits for, and in the end returns the episode.
RolloutCoroutine = Generator[list[Sequence], None, Episode]


class Engine:
    def __init__(
        self,
        model: HybridModel,
        tools: Iterable[Tool] = (),
        settings: EngineSettings | None = None,
        backend: Backend | None = None,
    ) -> None:
        self.model, self.backend = model, backend
        self.tools = {tool.name: tool for tool in tools}
        self.settings = settings or EngineSettings()
        modes = tuple(mode for mode in (Mode.TEXT, Mode.LATENT) if not (backend and mode in backend.modes))
        self.hf = HfBackend(model, self.settings, modes) if modes else None  # takes the modes that `backend` leaves
        self._backends: list[Backend] = [one for one in (self.hf, backend) if one]
        self._active: list[Sequence] = []  # oldest first
        self._kept: set[Sequence] = set()  # those whose KV cache outlasts their turn
        self._calls: dict[Sequence, Future[ToolResult]] = {}
        self._threads = ThreadPoolExecutor(self.settings.tool_threads, "tool")

    @property
    def positions_computed(self) -> int:
        return self.hf.positions_computed if self.hf else 0

    @property
    def batches_computed(self) -> int:
        return self.hf.batches_computed if self.hf else 0

    @property
    def cached(self) -> Mapping[Sequence, int]:
        """The positions that the hf back end holds for each sequence."""
        return self.hf.cache.lengths if self.hf else {}

    def run(self, requests: Iterable[Request]) -> Iterator[tuple[int, Episode]]:
        """Each request's index and episode, as it finishes. Requests are drawn only as there is room for them."""
        return self.run_rollouts(map(self._single, requests))

    def run_rollouts(self, scripts: Iterable[RolloutCoroutine]) -> Iterator[tuple[int, Episode]]:
        """The same for episodes that take several requests.

        If one fails, those under way are finished first, and then its error is raised.
        """
        failure: Exception | None = None
        source = enumerate(scripts)
        waiting: dict[int, tuple[RolloutCoroutine, list[Sequence]]] = {}
        try:
            while True:
                # Twice the batch, so that it stays full while some rows are with their tools.
                while not failure and len(waiting) < 2 * self.settings.max_batch and (item := next(source, None)):
                    waiting[item[0]] = item[1], []
                if not waiting and failure:
                    raise failure
                if not waiting:
                    return
                for index, (script, sequences) in list(waiting.items()):
                    if not all(sequence.mode is Mode.DONE for sequence in sequences):
                        continue
                    if errors := [sequence.error for sequence in sequences if sequence.error]:
                        failure = failure or errors[0]
                        del waiting[index]
                        script.close()
                        continue
                    try:
                        waiting[index] = script, next(script)
                    except StopIteration as end:
                        del waiting[index]
                        yield index, end.value
                self.step()
        finally:
            for script, sequences in waiting.values():
                script.close()
                for sequence in sequences:
                    self.drop(sequence)

    def _single(self, request: Request) -> RolloutCoroutine:
        sequence = self.submit(request)
        yield [sequence]
        return sequence.episode()

    def generate(self, requests: Iterable[Request]) -> list[Episode]:
        return [episode for _, episode in sorted(self.run(requests), key=lambda item: item[0])]

    def submit(self, request: Request, keep: bool = False, after: Sequence | None = None) -> Sequence:
        """`keep` holds on to the memory when the turn ends, for a request that comes `after` it."""
        if self.model.link is None and not request.rules.text_only:
            raise InputError("this model has no HybridLink, so it cannot think latently; run it as text only")
        if request.needs_logits and self.backend and Mode.TEXT in self.backend.modes:
            raise InputError("frequency and presence penalties, top log-probs and logit masks need the hf back end")
        context = min(backend.context for backend in self._backends)
        sequence = Sequence(request, self.model.renderer, self.span_for(request.rules), self.tools, context)
        if after:
            if self.hf and sequence.mode is not Mode.DONE:
                self.hf.hand_over(after, sequence)
            self.drop(after)
        if sequence.mode is not Mode.DONE:
            self._active.append(sequence)
            self._kept.update([sequence] * keep)
        return sequence

    def span_for(self, rules: Rules) -> Span:
        return rules.span.applied_to((self.model.agent_config or AgentConfig()).span)

    def drop(self, sequence: Sequence) -> None:
        """Stop a sequence if it is running, and free its memory."""
        self._active = [other for other in self._active if other is not sequence]
        self._kept.discard(sequence)
        if call := self._calls.pop(sequence, None):
            call.cancel()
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

    def step(self, patience: float | None = None) -> None:
        """At most one forward pass. Blocks, for `patience` seconds, only if every sequence is waiting on a tool."""
        if self._active and all(sequence in self._calls for sequence in self._active):
            wait(self._calls.values(), patience, return_when=FIRST_COMPLETED)
        for sequence in [sequence for sequence, call in self._calls.items() if call.done()]:
            sequence.observe(self._calls.pop(sequence).result())

        if self.hf and self.backend:  # side by side, so that neither waits for the other
            self.hf.step(self._ready(self.hf), functools.partial(self._step, self.backend))
        else:
            self._step(self._backends[0])

        for sequence in list(self._active):
            if sequence.mode is Mode.WAITING and sequence not in self._calls:
                assert sequence.call is not None
                self._calls[sequence] = self._threads.submit(
                    _call, self.tools[sequence.call.tool], sequence.call.argument
                )
            elif sequence.mode is Mode.DONE and sequence in self._kept and not sequence.error:
                self._active.remove(sequence)
            elif sequence.mode is Mode.DONE:
                self.drop(sequence)

    def _ready(self, backend: Backend) -> list[Sequence]:
        modes = backend.modes
        return [sequence for sequence in self._active if sequence.mode in modes]

    def _step(self, backend: Backend) -> None:
        backend.step(self._ready(backend))


def _call(tool: Tool, argument: Any) -> ToolResult:
    """A tool that throws costs its own call, not the batch."""
    try:
        result = tool(argument)
    except Exception as error:
        return ToolResult(f"{type(error).__name__}: {error}", "failed")
    return result if isinstance(result, ToolResult) else ToolResult(str(result))
