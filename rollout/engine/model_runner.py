"""A runner launches a planned forward pass, up to the sampler's table of decisions, and does not wait for it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridlink.config.generation import EngineSettings
from hybridlink.model.devices import upload
from hybridlink.model.flash import flash_works
from hybridlink.model.hybrid import HybridModel
from rollout.engine.batch import ID, LAST, POSITION, Batch, StepPlan
from rollout.engine.graphs import DecodeGraphs, StepInputs, bucket, embed
from rollout.engine.kv_cache import PagedKVCache
from rollout.engine.pages import pages_for
from rollout.engine.sampler import TOKEN, Decisions, Sampler
from rollout.engine.sequence import Sequence

_FEW = 8  # Up to this many positions of one sequence cost less as decode queries than as a prefill.
_GRAPH_PREFILL = 256  # A graph takes this many positions beside a full batch, such as drafts or a tool's result.

Outputs = tuple[Tensor, Decisions]  # Each row of the plan has a hidden state and a decision.


class ModelRunner:
    """A token and a latent vector are both just the next input, so all sequences share one forward pass."""

    def __init__(self, model: HybridModel, sampler: Sampler, cache: PagedKVCache, settings: EngineSettings) -> None:
        self._model, self._sampler, self.cache, self._settings = model, sampler, cache, settings
        self.graphs: DecodeGraphs | None = None
        self._gathers = False  # The attention kernel has failed its check.

    @property
    def has_graphs(self) -> bool:
        return self.graphs is not None and self.graphs.works

    def use_graphs(self) -> None:
        most_pages = 1 + self._settings.max_batch * pages_for(min(self.cache.capacity, self._model.max_context))
        self.graphs = DecodeGraphs(self._model, self._sampler, self.cache.store, most_pages, self._settings.compile)

    def describe(self) -> dict[str, str]:
        """Name the paths in use, after any fallback."""
        device, compiled = self._model.device, self.graphs is not None and self.graphs.compiled
        flash = self._model.head.weight.dtype != torch.float32 and flash_works(device)
        return {
            "decode_step": "eager" if not self.has_graphs else "compiled graphs" if compiled else "graphs",
            "decode_attention": "embedding_bag" if device.type == "cpu" else "gather" if self._gathers else "triton",
            "prefill_attention": "flash" if flash else "sdpa",
        }

    def launch(self, plan: StepPlan, previous: Decisions | None) -> Outputs | None:
        """Start the pass. Its outputs are valid until the next one, whose carried rows take them as `previous`."""
        self.cache.flush_copies()
        positions, rows = plan.positions, plan.rows
        graphed = self.has_graphs and positions <= self._settings.max_batch + _GRAPH_PREFILL
        batch = Batch(self.cache, plan, positions, bucket(positions)) if graphed else Batch(self.cache, plan, _FEW)
        inputs, outputs = self._upload(plan, batch, previous), None
        if graphed:
            assert self.graphs is not None
            candidates = max([row.state.candidates for row in rows]) if rows and plan.is_plain else None
            outputs = self.graphs.run(inputs, candidates, lambda: self._eager(batch, inputs))
        hidden, decisions = outputs or (self._eager(batch, inputs), None)
        if not rows:
            return None
        hidden = hidden[inputs.table[LAST, : len(rows)]]
        if decisions is None:
            decisions = self._sampler.decide(rows, hidden, inputs.controls, inputs.history)
            decisions = decisions.after(inputs.history if self.has_graphs else None)
        return hidden, decisions

    def sleep(self) -> None:
        self.cache.store.layers.clear()
        if self.graphs is not None:
            self.graphs.clear()

    def _eager(self, batch: Batch, inputs: StepInputs) -> Tensor:
        table, latents = inputs.table[:, : batch.positions], inputs.latents[: batch.positions]
        attention = batch.attention(table, inputs.pages)
        hidden = self._model.run(embed(self._model, table[ID], latents), table[POSITION], attention)
        if attention.gathered_decode:
            self._gathers = True
            if self.graphs is not None:
                self.graphs.works = False
        return hidden

    def _upload(self, plan: StepPlan, batch: Batch, previous: Decisions | None) -> StepInputs:
        weight, device, carried = self._model.head.weight, self._model.device, len(plan.carried)
        table, latents = upload(batch.inputs, device), weight.new_zeros(batch.inputs.shape[1], weight.size(1))
        if batch.latents:
            places, vectors = zip(*batch.latents, strict=True)
            latents[upload(places, device)] = upload(torch.stack(vectors), device).to(weight.dtype)
        history, merges = None, any(row.state.merges for row in plan.rows)
        if previous and carried:
            sources = upload(np.array(plan.carried), device)
            table[ID, :carried].bitwise_or_(previous.table[sources, TOKEN].long())  # A vector's id stays -1.
            torch.index_select(previous.latents, 0, sources, out=latents[:carried])
            if merges and previous.history is not None:
                history = previous.history.index_select(0, sources)
        if merges and (rest := plan.rows[0 if history is None else carried :]):
            uploaded = upload(self._sampler.history(rest), device)
            history = uploaded if history is None else torch.cat([history, uploaded])
        controls = upload(self._sampler.controls(plan.rows), device)
        return StepInputs(table, latents, upload(batch.pages, device), controls, history)


class PerSequenceRunner:
    """An architecture outside transformers' attention interface gets a forward pass for each sequence."""

    has_graphs = False

    def __init__(self, model: HybridModel, sampler: Sampler, cache: Any) -> None:
        self._model, self._sampler, self.cache = model, sampler, cache

    def describe(self) -> dict[str, str]:
        return {"decode_step": "eager", "decode_attention": "transformers", "prefill_attention": "transformers"}

    def launch(self, plan: StepPlan, previous: Decisions | None) -> Outputs | None:
        states, lengths = self._forward(plan), self.cache.lengths
        if not (rows := plan.rows):
            return None
        hidden = torch.stack([states[row.sequence][row.position - 1 - lengths[row.sequence]] for row in rows])
        sampler, device = self._sampler, hidden.device
        history = upload(sampler.history(rows), device) if any(row.state.merges for row in rows) else None
        return hidden, sampler.decide(rows, hidden, upload(sampler.controls(rows), device), history)

    def sleep(self) -> None:
        """Do nothing, as this cache has no tensors but those of its sequences."""

    def _forward(self, plan: StepPlan) -> dict[Sequence, Tensor]:
        """Return the hidden states [positions, hidden] of all that each sequence feeds. The caller commits the work."""
        model, states = self._model, {}
        for sequence, count in plan.work:
            places = range(self.cache.lengths[sequence], self.cache.lengths[sequence] + count)
            ids = upload(sequence.ids[places.start : places.stop] + plan.guesses.get(sequence, []), model.device)
            latents = [sequence.latents[place] for place in places if place in sequence.latents]
            latents.extend(plan.vectors.get(sequence, ()))
            output = model.backbone.base_model(
                inputs_embeds=model.embed(ids, torch.stack(latents) if latents else None)[None],
                past_key_values=self.cache.past(sequence),
                use_cache=True,
            )
            self.cache.caches[sequence], states[sequence] = output.past_key_values, output.last_hidden_state[0]
        return states
