"""vLLM's V2 model runner takes our step in place of its sampler, through the model's `ModelState`."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from rollout.backends.vllm.protocol import START_KEY
from rollout.backends.vllm.step import DeviceStep


class LatentState(DefaultModelState):
    """A decode's latent vector is on the device and a prefill's ids are on the host, so neither needs a host sync."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._prefills: dict[int, np.ndarray] = {}  # The key is the request's slot.

    def custom_sampler(self, sampler: Any) -> tuple[Any, None]:
        self.sampler = StepSampler(sampler)
        return self.sampler, None

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        self._prefills[req_index] = np.array(new_req_data.prefill_token_ids)
        if step := self.sampler.step:
            step.add(req_index, new_req_data.sampling_params.extra_args[START_KEY])

    def prepare_inputs_embeds(self, scheduled_encoder_inputs: Any, input_batch: Any, req_states: Any) -> Any:
        embeddings = super().prepare_inputs_embeds(scheduled_encoder_inputs, input_batch, req_states)
        batch, table, step = input_batch, self.model.latent_table, self.sampler.step
        if step and step.link:
            last = batch.logits_indices if batch.has_prefill else slice(batch.num_reqs)
            is_latent = batch.input_ids[last, None] >= table.first
            embeddings[last] = torch.where(is_latent, step.latents[batch.idx_mapping], embeddings[last])
        if batch.has_prefill:
            ids = np.zeros(batch.num_tokens, dtype=np.int64)
            for row in np.flatnonzero(batch.is_prefilling_np):
                start, end = batch.query_start_loc_np[row : row + 2]
                ahead = self._prefills[batch.idx_mapping_np[row]][batch.num_computed_prefill_tokens_np[row] :]
                ids[start:end] = ahead[: end - start]
            table.place(ids, embeddings)
        return embeddings


class StepSampler:
    """This sampler is vLLM's own until it has a `step`, so that vLLM warms up and profiles its memory as usual."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self.step: DeviceStep | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def take_over(self, model: Any, step: DeviceStep) -> None:
        self.step = step
        model.read_out = lambda hidden: hidden
        # The runner counts each sampled id in this table, which has no column for a latent id.
        self.penalties_state = SimpleNamespace(output_bin_counts=None)

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        if not self.step:
            self._stock.add_request(req_idx, sampling_params)

    def apply_staged_writes(self) -> None:
        if not self.step:
            self._stock.apply_staged_writes()

    def __call__(self, states: Tensor, input_batch: Any) -> Any:
        if not self.step:
            return self._stock(states, input_batch)
        batch = input_batch
        at_end = batch.num_computed_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
        ids, *report, moved = self.step(np.where(at_end, batch.idx_mapping_np, self.step.idle), states)
        # The reports travel as log-probs do: vLLM copies them to the host on a side stream.
        return SamplerOutput(ids[:, None], LogprobsTensors(*report), None, moved, torch.zeros_like(moved))
