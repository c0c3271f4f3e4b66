"""The decode loop. A token and a latent vector are both just the next input, so all rows share one forward pass."""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

import torch
from torch import Tensor

from hybridlink.decoding import EngineSettings, Rules, Sampling, Span
from hybridlink.episode import Episode
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.head import complement
from hybridlink.model.hybrid import HybridModel, Profile
from hybridlink.model.memory import SeparateMemory, WorkingMemory
from rollout.sampling import penalise_repeats, sample
from rollout.scheduler import Scheduler
from rollout.sequence import Mode, Request, Sequence
from tools.base import Tool, ToolResult

_NOT_FINITE = "the model's output is not finite; its weights are damaged, or its training diverged"

# Submits requests, yields the sequences that it waits for, and in the end returns the episode.
Script = Generator[list[Sequence], None, Episode]


class Speaker(Protocol):
    """Another engine that takes over the text spans."""

    context: int

    def step(self, speaking: list[Sequence]) -> None:
        """Advance these sequences, through `Sequence.speak`. It may take several calls before any of them moves."""

    def cancel(self, sequence: Sequence) -> None: ...


class Engine:
    def __init__(
        self,
        model: HybridModel,
        tools: Iterable[Tool] = (),
        settings: EngineSettings | None = None,
        speaker: Speaker | None = None,
    ) -> None:
        self.model, self.speaker = model, speaker
        self.tools = {tool.name: tool for tool in tools}
        self.settings = settings or EngineSettings()
        self.memory = (WorkingMemory if model.packs else SeparateMemory)(model, self.settings.cache_tokens)
        self.scheduler = Scheduler(self.memory, self.settings)
        self.positions_computed = 0
        self._active: list[Sequence] = []  # oldest first
        self._kept: list[Sequence] = []  # those whose memory outlasts their turn
        self._calls: dict[Sequence, Future[ToolResult]] = {}
        self._threads = ThreadPoolExecutor(self.settings.tool_threads, "tool")
        self._directions: Tensor | None = None

    def run(self, requests: Iterable[Request]) -> Iterator[tuple[int, Episode]]:
        """Each request's index and episode, as it finishes. Requests are drawn only as there is room for them."""
        return self.play(map(self._single, requests))

    def play(self, scripts: Iterable[Script]) -> Iterator[tuple[int, Episode]]:
        """The same for episodes that take several requests."""
        source = enumerate(scripts)
        waiting: dict[int, tuple[Script, list[Sequence]]] = {}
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

    def _single(self, request: Request) -> Script:
        sequence = self.submit(request)
        yield [sequence]
        return sequence.episode()

    def generate(self, requests: Iterable[Request]) -> list[Episode]:
        return [episode for _, episode in sorted(self.run(requests), key=lambda item: item[0])]

    def submit(self, request: Request, keep: bool = False, after: Sequence | None = None) -> Sequence:
        """`keep` holds on to the memory when the turn ends, for a request that comes `after` it."""
        if self.model.link is None and not request.rules.text_only:
            raise InputError("this model has no HybridLink, so it cannot think latently; run it as text only")
        context = min((self.speaker.context if self.speaker else self.model.max_context), self.memory.budget)
        sequence = Sequence(request, self.model.codec, self.span_for(request.rules), self.tools, context)
        if after:
            if after in self.memory.lengths and sequence.mode is not Mode.DONE:
                self.memory.hand_over(after, sequence)
            self.drop(after)
        if sequence.mode is not Mode.DONE:
            self._active.append(sequence)
            self._kept += [sequence] * keep
        return sequence

    def span_for(self, rules: Rules) -> Span:
        return rules.span.applied_to((self.model.profile or Profile()).span)

    @torch.inference_mode()
    def drop(self, sequence: Sequence) -> None:
        """Stop a sequence if it is running, and free its memory."""
        self._active = [other for other in self._active if other is not sequence]
        self._kept = [other for other in self._kept if other is not sequence]
        if call := self._calls.pop(sequence, None):
            call.cancel()
        if self.speaker:
            self.speaker.cancel(sequence)
        if sequence in self.memory.lengths:
            self.memory.release(sequence)

    def forget(self) -> None:
        """Free all that was computed, as is needed when the weights change."""
        self.memory.clear()
        self._directions = None

    @torch.inference_mode()
    def step(self, patience: float | None = None) -> None:
        """At most one forward pass. Blocks, for `patience` seconds, only if every sequence is waiting on a tool."""
        if self._active and all(sequence in self._calls for sequence in self._active):
            wait(self._calls.values(), patience, return_when=FIRST_COMPLETED)
        for sequence in [sequence for sequence, call in self._calls.items() if call.done()]:
            sequence.observe(self._calls.pop(sequence).result())

        here = (Mode.THINKING,) if self.speaker else (Mode.THINKING, Mode.SPEAKING)
        ready = [sequence for sequence in self._active if sequence.mode in here]
        away = [sequence for sequence in self._kept if sequence not in self._active]
        away += [sequence for sequence in reversed(self._active) if sequence.mode not in here]
        if work := self.scheduler.plan(ready, away):
            self._forward(work)
        if self.speaker:
            self.speaker.step([sequence for sequence in self._active if sequence.mode is Mode.SPEAKING])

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

        caught_up = [(row, sequence) for row, (sequence, _) in enumerate(work) if held[sequence] == len(sequence.ids)]
        thinking: dict[Callable[[Tensor], Tensor], dict[Sequence, int]] = defaultdict(dict)
        speaking: dict[Sampling, dict[Sequence, int]] = defaultdict(dict)
        for row, sequence in caught_up:
            if sequence.thought_out:
                sequence.hand_on(self.memory)
            elif sequence.mode is Mode.THINKING:
                silence = sequence.request.silence
                thinking[silence.step if silence else self.model.think][sequence] = row
            else:
                speaking[sequence.request.sampling][sequence] = row
        for step, rows in thinking.items():
            self._think(list(rows), hidden[list(rows.values())], step)
        for sampling, rows in speaking.items():
            self._speak(list(rows), hidden[list(rows.values())], sampling)

    def _speak(self, sequences: list[Sequence], hidden: Tensor, sampling: Sampling) -> None:
        logits = self.model.head.logits(hidden)
        if sampling.repetition_penalty != 1:
            logits = penalise_repeats(logits, [sequence.ids for sequence in sequences], sampling.repetition_penalty)
        logits = self.model.head.ban(
            logits, torch.tensor([sequence.bans for sequence in sequences], device=hidden.device)
        )
        tokens, logprobs = sample(logits, sampling, [sequence.rng for sequence in sequences])
        for sequence, token, logprob in zip(sequences, tokens.tolist(), logprobs.tolist(), strict=True):
            if not math.isfinite(logprob):
                raise RunStopped(_NOT_FINITE)
            sequence.speak(token, logprob)

    def _think(self, sequences: list[Sequence], hidden: Tensor, step: Callable[[Tensor], Tensor]) -> None:
        latents = step(hidden)
        exits: dict[int, bool] = {}
        for rule in ("head", "cosine"):
            rows = [row for row, one in enumerate(sequences) if one.may_exit and one.span.exit_rule == rule]
            if rows:
                scores = self.model.head.logits(hidden[rows]) if rule == "head" else self._similarity(latents[rows])
                exits |= zip(rows, (scores.argmax(-1) == self.model.codec.end_latent).tolist(), strict=True)
        if rows := [row for row, one in enumerate(sequences) if one.may_exit and one.span.exit_rule == "sampled"]:
            exits |= zip(rows, self._sample_exits([sequences[row] for row in rows], hidden[rows]), strict=True)
        latents = latents.cpu()
        if not latents.isfinite().all():
            raise RunStopped(_NOT_FINITE)
        for row, sequence in enumerate(sequences):
            if exits.get(row):
                sequence.exit_span()
            else:
                sequence.think(latents[row].clone())
            if sequence.stale:
                self.memory.release(sequence)
                sequence.stale = False

    def _sample_exits(self, sequences: list[Sequence], hidden: Tensor) -> list[bool]:
        temperatures = [sequence.request.sampling.temperature or 1 for sequence in sequences]
        logits = self.model.head.logits(hidden)
        leave = (logits / logits.new_tensor(temperatures)[:, None]).log_softmax(-1)[:, self.model.codec.end_latent]
        odds = zip(sequences, leave.tolist(), complement(leave).tolist(), strict=True)
        return [sequence.choose_exit(out, on) for sequence, out, on in odds]

    def _similarity(self, latents: Tensor) -> Tensor:
        if self._directions is None:
            self._directions = self.model.token_directions()
        return latents @ self._directions.T


def _call(tool: Tool, argument: Any) -> ToolResult:
    """A tool that throws costs its own call, not the batch."""
    try:
        result = tool(argument)
    except Exception as error:
        return ToolResult(f"{type(error).__name__}: {error}", "failed")
    return result if isinstance(result, ToolResult) else ToolResult(str(result))
