"""The hf back end runs text and latent steps on transformers' model code, with a paged KV cache and CUDA graphs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hybridlink.config.generation import EngineSettings
from hybridlink.model.backbone import cache_obstacle
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.prepacked import clear_prepacked, use_prepacked_linears
from rollout.engine.batch import StepPlan
from rollout.engine.drafts import Drafter
from rollout.engine.graphs import DraftGraphs
from rollout.engine.kv_cache import PagedKVCache, PerSequenceCache, default_capacity
from rollout.engine.model_runner import ModelRunner, PerSequenceRunner
from rollout.engine.sampler import Decisions, Row, Sampler
from rollout.engine.scheduler import Scheduler
from rollout.engine.sequence import Mode, Sequence
from rollout.engine.stateful import StatefulCache, StatefulRunner
from rollout.engine.transfers import Download


@dataclass
class _Launched:
    """This forward pass has been launched, and the host has not yet read its decisions."""

    plan: StepPlan
    hidden: Tensor  # [rows, hidden]
    decisions: Decisions
    download: Download
    first_rows: dict[Sequence, int]  # These sequences still want their rows, which begin at this index.


class HfBackend:
    """With CUDA graphs, it launches each pass before it reads the last one, so the GPU does not wait for the host.

    The new pass takes each sequence's input from the last one on the device, and assumes that this input changes no
    mode or mask. Where that turns out wrong, the sequence's row is dropped and computed again in the following pass.
    """

    def __init__(
        self, model: HybridModel, settings: EngineSettings, modes: tuple[Mode, ...] = (Mode.TEXT, Mode.LATENT)
    ) -> None:
        use_prepacked_linears(model.backbone)
        if model.lookahead:
            use_prepacked_linears(model.lookahead)
        self.modes, self.context, self._model, self._settings = modes, model.max_context, model, settings
        self._sampler, self._drafter = Sampler(model), Drafter(model, settings.draft_threshold)
        capacity = settings.cache_tokens or default_capacity(model, settings.max_batch)
        self.runner: ModelRunner | PerSequenceRunner
        if cache_obstacle(model.config):
            self.runner = StatefulRunner(model, self._sampler, StatefulCache(capacity, model))
        elif model.packs:
            self.runner = ModelRunner(model, self._sampler, PagedKVCache(capacity, model.device), settings)
        else:
            self.runner = PerSequenceRunner(model, self._sampler, PerSequenceCache(capacity))
        self.cache = self.runner.cache
        self.scheduler = Scheduler(self.cache, settings.max_batch, settings.prefill_positions(model.device.type))
        self.positions_computed = self.batches_computed = 0
        self._unread: _Launched | None = None
        if model.device.type == "cuda" and not settings.enforce_eager:
            self.use_graphs()

    @property
    def cached(self) -> Mapping[Sequence, int]:
        return self.cache.lengths

    def use_graphs(self) -> None:
        """Run decode steps and drafts as CUDA graphs. Without CUDA they run in the same static buffers, uncaptured."""
        if isinstance(self.runner, ModelRunner):
            self.runner.use_graphs()
            self._drafter.graphs = DraftGraphs(self._model) if self._model.lookahead else None

    def step(self, ready: list[Sequence], meanwhile: Callable[[], None] | None = None) -> None:
        """Launch at most one pass. `meanwhile` is called until the device has finished it, and at least once."""
        with torch.inference_mode():
            launched = self._launch(self._plan(ready))
            if self._unread:
                self._read(self._unread)
                if launched:
                    self._confirm(launched)
            self._unread = launched = launched if launched and launched.first_rows else None
        if meanwhile:
            meanwhile()
            while launched and not launched.download.done():
                meanwhile()
        if launched and (meanwhile or not self._may_run_ahead(launched)):
            with torch.inference_mode():
                self._unread = None
                self._read(launched)

    def cancel(self, sequence: Sequence) -> None:
        if self._unread:
            self._unread.first_rows.pop(sequence, None)
        if sequence in self.cache.lengths:
            self.cache.release(sequence)

    def hand_over(self, sequence: Sequence, heir: Sequence) -> None:
        """Let the next turn of a conversation go on from the KV cache of the last."""
        if sequence in self.cache.lengths:
            self.cache.hand_over(sequence, heir)

    def reset_cache(self) -> None:
        """Forget what was computed with the weights. Running sequences are computed again."""
        self._unread = None
        self.cache.clear()
        self._sampler.reset_cache()
        self._drafter.clear()
        clear_prepacked()

    def sleep(self) -> None:
        self.reset_cache()
        self.runner.sleep()
        if self._drafter.graphs is not None:
            self._drafter.graphs.clear()
        torch.cuda.empty_cache()

    def _plan(self, ready: list[Sequence]) -> StepPlan:
        cache, plan = self.cache, StepPlan(self.scheduler.plan(ready))
        caught_up = [own for own, count in plan.work if cache.lengths[own] + count == len(own.ids)]
        for sequence, source in self._unread.first_rows.items() if self._unread else ():
            length = len(sequence.ids)
            # The scheduler has no work for these, unless it has just evicted them.
            if cache.lengths.get(sequence) == length and length + 1 < sequence.max_length and cache.grow(sequence, 1):
                plan.carried.append(source)
                plan.rows.append(Row(sequence, length + 1, sequence.state(1)))
        room = self._settings.max_batch - len(plan.work)
        del plan.carried[room:], plan.rows[room:]
        drafts = self._drafter.propose(filter(cache.can_rewind, caught_up), len(plan.work) + len(plan.carried))
        for sequence in caught_up:
            if not sequence.thought_out:
                plan.rows.append(Row(sequence, len(sequence.ids), sequence.state()))
            if (draft := drafts.get(sequence)) and cache.grow(sequence, len(draft.steps)):
                draft.add_to(plan, sequence)
        return plan

    def _launch(self, plan: StepPlan) -> _Launched | None:
        if not (plan.work or plan.carried):
            return None
        outputs = self.runner.launch(plan, self._unread.decisions if self._unread else None)
        self.cache.commit(plan.work)
        self.positions_computed += plan.positions
        self.batches_computed += 1
        for sequence, _ in plan.work:
            if sequence.thought_out and self.cache.lengths[sequence] == len(sequence.ids):
                self._hand_off(sequence)
        if outputs is None:
            return None
        hidden, decisions = outputs
        first_rows = {row.sequence: index for index, row in enumerate(plan.rows) if not row.draft}
        thinking = any(row.state.in_span for row in plan.rows)
        download = Download(decisions.table[: len(plan.rows)], decisions.latents[: len(plan.rows) * thinking])
        return _Launched(plan, hidden, decisions, download, first_rows)

    def _may_run_ahead(self, launched: _Launched) -> bool:
        """Tell whether the next pass can be planned without this one's tokens, which drafts and penalties need."""
        plan = launched.plan
        may_draft = plan.guesses or self._drafter.eligible(launched.first_rows, len(plan.work) + len(plan.carried))
        return self.runner.has_graphs and plan.is_plain and not may_draft

    def _confirm(self, launched: _Launched) -> None:
        """Keep the rows of a pass that ran ahead if their assumptions held, and commit the inputs that it carried."""
        rows, carried = launched.plan.rows, len(launched.plan.carried)
        launched.first_rows = {own: index for own, index in launched.first_rows.items() if rows[index].is_due()}
        self.cache.commit([(own, 1) for own, index in launched.first_rows.items() if index < carried])

    def _read(self, launched: _Launched) -> None:
        """Wait for the device, and give each sequence its next input, and one more for each accepted drafted step."""
        (table, latents), plan, sources = launched.download.result(), launched.plan, {}
        # A view would keep its whole batch alive, so the rows are copied. torch's stub has the wrong return type.
        vectors: Any = torch.unbind_copy(latents)  # type: ignore[func-returns-value]
        decisions = table.tolist()
        for sequence, first in launched.first_rows.items():
            row, last, written = plan.rows[first], first, len(sequence.tokens)
            if sequence.error:  # It has failed since the launch.
                continue
            self._sampler.apply(row, decisions[first], vectors[first] if row.state.in_span else None)
            if sequence in plan.guesses:
                for row in plan.rows[first + 1 : first + 1 + len(plan.guesses[sequence])]:
                    if not row.is_due() or row.draft != (*sequence.tokens[written:],):
                        break
                    last += 1
                    self._sampler.apply(row, decisions[last], vectors[last] if row.state.in_span else None)
                self.cache.commit([(sequence, last - first)])
                self._drafter.record(sequence, last - first)
            sources[sequence] = last, plan.rows[last].position
            if sequence.stale and sequence in self.cache.lengths:
                self.cache.release(sequence)
            sequence.stale = False
        self._drafter.remember(launched.hidden, sources)

    def _hand_off(self, sequence: Sequence) -> None:
        assert sequence.request.latent_turn is not None
        if (start := sequence.request.latent_turn.slice_from) is not None:
            assert isinstance(self.cache, PagedKVCache)
            sequence.kv_slice = self.cache.kv_slice(sequence, start)
        sequence.hand_off()
