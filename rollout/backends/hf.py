"""Text and latent steps on transformers' model code, with a paged KV cache and CUDA graphs."""

from collections.abc import Callable, Mapping

import torch

from hybridlink.config.generation import EngineSettings
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.prepacked import clear_prepacked, use_prepacked_linears
from rollout.engine.kv_cache import PagedKVCache, PerSequenceCache, Work, default_capacity
from rollout.engine.model_runner import ModelRunner, PerSequenceRunner
from rollout.engine.sampler import Sampler
from rollout.engine.scheduler import Scheduler
from rollout.engine.sequence import Mode, Sequence


class HfBackend:
    def __init__(
        self, model: HybridModel, settings: EngineSettings, modes: tuple[Mode, ...] = (Mode.TEXT, Mode.LATENT)
    ) -> None:
        use_prepacked_linears(model.backbone)
        self.modes, self.context, self._device = modes, model.max_context, model.device
        self._sampler = Sampler(model)
        capacity = settings.cache_tokens or default_capacity(model, settings.max_batch)
        self.runner = (
            ModelRunner(model, self._sampler, PagedKVCache(capacity, model.device), settings)
            if model.packs
            else PerSequenceRunner(model, self._sampler, PerSequenceCache(capacity))
        )
        self.cache = self.runner.cache
        self.scheduler = Scheduler(self.cache, settings.max_batch, settings.prefill_positions(model.device.type))
        self.positions_computed = self.batches_computed = 0

    @property
    def cached(self) -> Mapping[Sequence, int]:
        return self.cache.lengths

    def step(self, ready: list[Sequence], meanwhile: Callable[[], None] | None = None) -> None:
        """At most one forward pass. `meanwhile` is called until the device has finished it, and at least once."""
        with torch.inference_mode():
            work = self.scheduler.plan(ready)
            caught_up = [one for one, count in work if self.cache.lengths[one] + count == len(one.ids)]
            if work:
                self.runner.launch(work, [sequence for sequence in caught_up if not sequence.thought_out])
        if meanwhile:
            on_gpu = work and self._device.type == "cuda"
            done = torch.cuda.current_stream(self._device).record_event() if on_gpu else None
            meanwhile()
            while done and not done.query():
                meanwhile()
        if work:
            self._finish(work, caught_up)

    @torch.inference_mode()
    def _finish(self, work: Work, caught_up: list[Sequence]) -> None:
        handing_off = [sequence for sequence in caught_up if sequence.thought_out]
        self.runner.finish([sequence for sequence in caught_up if not sequence.thought_out])
        self.positions_computed += sum(count for _, count in work)
        self.batches_computed += 1
        for sequence in handing_off:
            self._hand_off(sequence)
        for sequence in caught_up:
            if sequence.stale:
                self.cache.release(sequence)
                sequence.stale = False

    def cancel(self, sequence: Sequence) -> None:
        if sequence in self.cache.lengths:
            self.cache.release(sequence)

    def hand_over(self, sequence: Sequence, heir: Sequence) -> None:
        """The next turn of a conversation goes on from the KV cache of the last."""
        if sequence in self.cache.lengths:
            self.cache.hand_over(sequence, heir)

    def reset_cache(self) -> None:
        """Forget what was computed with the weights. Running sequences are computed again."""
        self.cache.clear()
        self._sampler.reset_cache()
        clear_prepacked()

    def sleep(self) -> None:
        self.reset_cache()
        self.runner.sleep()
        torch.cuda.empty_cache()

    def _hand_off(self, sequence: Sequence) -> None:
        assert sequence.request.latent_turn is not None
        if (start := sequence.request.latent_turn.slice_from) is not None:
            assert isinstance(self.cache, PagedKVCache)
            sequence.kv_slice = self.cache.kv_slice(sequence, start)
        sequence.hand_off()
