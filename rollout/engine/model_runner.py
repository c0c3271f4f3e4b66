"""Runs a forward pass that the scheduler has planned, up to the sampler's table of decisions."""

import torch
from torch import Tensor

from hybridlink.config.generation import EngineSettings
from hybridlink.model.flash import flash_works
from hybridlink.model.hybrid import HybridModel
from rollout.engine.batch import ID, LAST, LENGTH, POSITION, SLOT, START, Batch
from rollout.engine.graphs import DecodeGraphs, embed
from rollout.engine.kv_cache import PagedKVCache, PerSequenceCache, Work
from rollout.engine.paged_attention import MixedAttention, PageIndex
from rollout.engine.pages import pages_for
from rollout.engine.sampler import LATENT, Sampler
from rollout.engine.sampling import is_filtered
from rollout.engine.sequence import Mode, Sequence

_FEW = 4  # positions of one sequence that cost less as decode queries than as a prefill
_GRAPH_PREFILL = 256  # positions beside a full batch that a graph takes too, such as a tool's result


class ModelRunner:
    """A token and a latent vector are both just the next input, so all sequences share one forward pass."""

    def __init__(self, model: HybridModel, sampler: Sampler, cache: PagedKVCache, settings: EngineSettings) -> None:
        self._model, self._sampler, self.cache, self._settings = model, sampler, cache, settings
        self.graphs: DecodeGraphs | None = None
        self._gathers = False  # the attention kernel failed its check
        self._table: Tensor | None = None  # the last pass's, whose latent vectors are still on the device
        self._rows: dict[Sequence, tuple[int, Tensor]] = {}
        self.latents_uploaded = 0
        if model.device.type == "cuda" and not settings.enforce_eager:
            self.use_graphs()

    def use_graphs(self) -> None:
        """Without CUDA the same step runs in the same buffers, uncaptured."""
        most_pages = 1 + self._settings.max_batch * pages_for(min(self.cache.capacity, self._model.max_context))
        self.graphs = DecodeGraphs(self._model, self._sampler, self.cache.store, most_pages, self._settings.compile)

    def describe(self) -> dict[str, str]:
        """The paths in use, after any fallback."""
        device, step = self._model.device, None if self.graphs is None else self.graphs.step
        flash = self._model.head.weight.dtype != torch.float32 and flash_works(device)
        return {
            "decode_step": "eager" if step is None else "compiled graphs" if step.compiled else "graphs",
            "decode_attention": "embedding_bag" if device.type == "cpu" else "gather" if self._gathers else "triton",
            "prefill_attention": "flash" if flash else "sdpa",
        }

    def launch(self, work: Work, sampled: list[Sequence]) -> None:
        """Start on `work`, and on the next input of each of `sampled`, which it brings to their ends."""
        self.cache.flush_copies()
        controls = self._sampler.controls(sampled)
        positions = sum(count for _, count in work)
        hidden = table = None
        if self.graphs is not None and self.graphs.step and positions <= self._settings.max_batch + _GRAPH_PREFILL:
            batch = Batch(self.cache, work, sampled, positions)
            latents = self._latents(batch)
            outputs = self.graphs.run(
                batch, latents, controls, _graph_kind(sampled), lambda: self._eager(batch, latents)
            )
            hidden, table = outputs or (None, None)
        if hidden is None:
            batch = Batch(self.cache, work, sampled, _FEW)
            hidden = self._eager(batch, self._latents(batch))
        self.cache.commit(work)
        if table is None and sampled:
            last = batch.inputs[LAST, : len(sampled)].to(hidden.device, non_blocking=True)
            table = self._sampler.decide_each(sampled, hidden[last], controls)
        self._table, self._rows = table, {}

    def finish(self, sampled: list[Sequence]) -> None:
        """Wait for the device, and give them those inputs."""
        if self._table is not None:
            self._rows = self._sampler.apply(sampled, self._table)

    def sleep(self) -> None:
        self._table, self._rows = None, {}
        self.cache.store.layers.clear()
        if self.graphs is not None:
            self.graphs.clear()

    def _eager(self, batch: Batch, latents: Tensor) -> Tensor:
        inputs, pages = (part.to(latents.device, non_blocking=True) for part in (batch.inputs, batch.pages))
        index = PageIndex(pages, inputs[START, : batch.decode_queries], inputs[LENGTH, : batch.decode_queries])
        plan = MixedAttention(self.cache.store, inputs[SLOT], index, batch.prefill(latents.device))
        hidden = self._model.run(embed(self._model, inputs[ID], latents), inputs[POSITION], plan)
        if plan.gathered_decode:
            self._gathers = True
            if self.graphs is not None:
                self.graphs.step = None
        return hidden

    def _latents(self, batch: Batch) -> Tensor:
        """A row for each position. A vector that the last pass made is taken where it lies, on the device."""
        weight = self._model.head.weight
        latents = weight.new_zeros(batch.inputs.size(1), weight.size(1))
        carried, places, vectors = [], [], []
        for place, sequence, position in batch.latents:
            row, vector = self._rows.get(sequence, (0, None))
            if vector is sequence.latents[position]:
                carried.append((place, row))
            else:
                places.append(place)
                vectors.append(sequence.latents[position])
        if carried:
            assert self._table is not None
            targets, rows = torch.tensor(carried).to(weight.device, non_blocking=True).T
            latents[targets] = self._table[rows, LATENT:].to(weight.dtype)
        if places:
            targets = torch.tensor(places).to(weight.device, non_blocking=True)
            latents[targets] = torch.stack(vectors).to(weight.device, weight.dtype, non_blocking=True)
            self.latents_uploaded += len(places)
        return latents


def _graph_kind(sampled: list[Sequence]) -> bool | None:
    """`filtered` of `DecodeStep`."""
    if not sampled or not all(map(Sampler.is_plain, sampled)):
        return None
    return any(one.mode is Mode.TEXT and is_filtered(one.request.sampling) for one in sampled)


class PerSequenceRunner:
    """For architectures outside transformers' attention interface: a forward pass for each sequence."""

    def __init__(self, model: HybridModel, sampler: Sampler, cache: PerSequenceCache) -> None:
        self._model, self._sampler, self.cache = model, sampler, cache
        self._states: dict[Sequence, Tensor] = {}

    def describe(self) -> dict[str, str]:
        return {"decode_step": "eager", "decode_attention": "transformers", "prefill_attention": "transformers"}

    def launch(self, work: Work, sampled: list[Sequence]) -> None:
        model, states = self._model, self._states
        for sequence, count in work:
            places = range(self.cache.lengths[sequence], self.cache.lengths[sequence] + count)
            ids = torch.tensor(sequence.ids[places.start : places.stop], device=model.device)
            latents = [sequence.latents[place] for place in places if place in sequence.latents]
            output = model.backbone.base_model(
                inputs_embeds=model.embed(ids, torch.stack(latents) if latents else None)[None],
                past_key_values=self.cache.caches[sequence],
                use_cache=True,
            )
            self.cache.caches[sequence], states[sequence] = output.past_key_values, output.last_hidden_state[0, -1]
            self.cache.commit([(sequence, count)])

    def finish(self, sampled: list[Sequence]) -> None:
        states, self._states = self._states, {}
        if sampled:
            self._sampler.advance(sampled, torch.stack([states[sequence] for sequence in sampled]))

    def sleep(self) -> None:
        """Its cache has no tensors but those of its sequences."""
