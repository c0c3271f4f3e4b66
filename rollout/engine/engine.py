"""The decode loop. A token and a latent vector are both just the next input, so all rows share one forward pass."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from hybridlink.config.generation import EngineSettings, Rules, Span
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.model.hybrid import AgentConfig, HybridModel
from hybridlink.model.prepacked import clear_prepacked, use_prepacked_linears
from rollout.engine.backend import Backend
from rollout.engine.kv_cache import KVCache, PerSequenceCache
from rollout.engine.sampler import Sampler
from rollout.engine.scheduler import Scheduler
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
        use_prepacked_linears(model.backbone)
        self.model, self.backend = model, backend
        self.tools = {tool.name: tool for tool in tools}
        self.settings = settings or EngineSettings()
        self.memory = (KVCache if model.packs else PerSequenceCache)(model, self.settings.cache_tokens)
        self.scheduler = Scheduler(self.memory, self.settings)
        self.positions_computed = self.batches_computed = 0
        self._active: list[Sequence] = []  # oldest first
        self._kept: list[Sequence] = []  # those whose memory outlasts their turn
        self._calls: dict[Sequence, Future[ToolResult]] = {}
        self._threads = ThreadPoolExecutor(self.settings.tool_threads, "tool")
        self._sampler = Sampler(model)
        self._modes = [mode for mode in (Mode.TEXT, Mode.LATENT) if not (backend and mode in backend.modes)]

    def run(self, requests: Iterable[Request]) -> Iterator[tuple[int, Episode]]:
        """Each request's index and episode, as it finishes. Requests are drawn only as there is room for them."""
        return self.run_rollouts(map(self._single, requests))

    def run_rollouts(self, scripts: Iterable[RolloutCoroutine]) -> Iterator[tuple[int, Episode]]:
        """The same for episodes that take several requests."""
        source = enumerate(scripts)
        waiting: dict[int, tuple[RolloutCoroutine, list[Sequence]]] = {}
        try:
            while True:
                # Twice the batch, so that it stays full while some rows are with their tools.
                while len(waiting) < 2 * self.settings.max_batch and (item := next(source, None)):
                    waiting[item[0]] = item[1], []
                if not waiting:
                    return
                for index, (script, sequences) in list(waiting.items()):
                    if all(sequence.mode is Mode.DONE for sequence in sequences):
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
        context = self.backend.context if self.backend else self.model.max_context
        context = min(context, self.memory.budget) if self._modes else context
        sequence = Sequence(request, self.model.renderer, self.span_for(request.rules), self.tools, context)
        if after:
            if after in self.memory.lengths and sequence.mode is not Mode.DONE:
                self.memory.hand_over(after, sequence)
            self.drop(after)
        if sequence.mode is not Mode.DONE:
            self._active.append(sequence)
            self._kept += [sequence] * keep
        return sequence

    def span_for(self, rules: Rules) -> Span:
        return rules.span.applied_to((self.model.agent_config or AgentConfig()).span)

    @torch.inference_mode()
    def drop(self, sequence: Sequence) -> None:
        """Stop a sequence if it is running, and free its memory."""
        self._active = [other for other in self._active if other is not sequence]
        self._kept = [other for other in self._kept if other is not sequence]
        if call := self._calls.pop(sequence, None):
            call.cancel()
        if self.backend:
            self.backend.cancel(sequence)
        if sequence in self.memory.lengths:
            self.memory.release(sequence)

    def reset_cache(self) -> None:
        """Free all that was computed, as is needed when the weights change."""
        self.memory.clear()
        self._sampler.reset_cache()
        clear_prepacked()

    def sleep(self) -> None:
        """Give back the device memory that is not weights. Those may then move; all is rebuilt when it is needed."""
        self.reset_cache()

    @torch.inference_mode()
    def step(self, patience: float | None = None) -> None:
        """At most one forward pass. Blocks, for `patience` seconds, only if every sequence is waiting on a tool."""
        if self._active and all(sequence in self._calls for sequence in self._active):
            wait(self._calls.values(), patience, return_when=FIRST_COMPLETED)
        for sequence in [sequence for sequence, call in self._calls.items() if call.done()]:
            sequence.observe(self._calls.pop(sequence).result())

        ready = [sequence for sequence in self._active if sequence.mode in self._modes]
        away = [sequence for sequence in self._kept if sequence not in self._active]
        away += [sequence for sequence in reversed(self._active) if sequence.mode not in self._modes]
        if work := self.scheduler.plan(ready, away):
            self._forward(work)
        if self.backend:
            self.backend.step([sequence for sequence in self._active if sequence.mode in self.backend.modes])

        for sequence in list(self._active):
            if sequence.mode is Mode.WAITING and sequence not in self._calls:
                assert sequence.call is not None
                self._calls[sequence] = self._threads.submit(
                    _call, self.tools[sequence.call.tool], sequence.call.argument
                )
            elif sequence.mode is Mode.DONE and sequence in self._kept:
                self._active.remove(sequence)
            elif sequence.mode is Mode.DONE:
                self.drop(sequence)

    def _forward(self, work: list[tuple[Sequence, int]]) -> None:
        held = self.memory.lengths
        places = [(sequence, held[sequence] + offset) for sequence, count in work for offset in range(count)]
        ids = torch.tensor([sequence.ids[position] for sequence, position in places], device=self.model.device)
        latents = [sequence.latents[position] for sequence, position in places if position in sequence.latents]
        hidden = self.memory.extend(work, self.model.embed(ids, torch.stack(latents) if latents else None))
        self.positions_computed += len(places)
        self.batches_computed += 1

        caught_up = {sequence: row for row, (sequence, _) in enumerate(work) if held[sequence] == len(sequence.ids)}
        for sequence in [sequence for sequence in caught_up if sequence.thought_out]:
            sequence.hand_off(self.memory)
            del caught_up[sequence]
        self._sampler.advance(list(caught_up), hidden[list(caught_up.values())])
        for sequence in caught_up:
            if sequence.stale:
                self.memory.release(sequence)
                sequence.stale = False


def _call(tool: Tool, argument: Any) -> ToolResult:
    """A tool that throws costs its own call, not the batch."""
    try:
        result = tool(argument)
    except Exception as error:
        return ToolResult(f"{type(error).__name__}: {error}", "failed")
    return result if isinstance(result, ToolResult) else ToolResult(str(result))
