"""Text and latent steps both inside vLLM's batch, on one copy of the weights.

A request lasts from one tool call to the next. After each forward pass our logits processor hands the hidden states
to the same `Sampler` that the HF engine uses, and has vLLM take the id that it chose: a token's, or a latent vector's.
"""

import math
import os
from pathlib import Path

import torch
from torch import Tensor

from hybridlink.config.backend import VllmSettings
from hybridlink.config.generation import EngineSettings
from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_description, load_link, read_agent_config, stored_stops
from hybridlink.model.devices import pick_device, pick_dtype
from hybridlink.model.hybrid import context_length
from hybridlink.model.renderer import Renderer
from rollout.backends.vllm.host import VllmHost, configure_vllm, require_vllm
from rollout.backends.vllm_native.hosted_model import HostedModel
from rollout.backends.vllm_native.latent_ids import LatentIds
from rollout.engine.sampler import Sampler
from rollout.engine.sequence import Mode, Sequence

_BLOCK = 32  # positions. A request that comes back from a tool computes its last, partial block again
_SPARE_IDS = 1 << 15  # latent ids that may outlive their sequences, before all are given out afresh


class NativeVllm(VllmHost):
    modes = (Mode.TEXT, Mode.LATENT)

    def __init__(
        self,
        folder: Path,
        settings: VllmSettings,
        engine: EngineSettings,
        max_context: int | None,
        sleeps: bool = False,
        dtype: str | None = None,
    ) -> None:
        require_vllm("vllm_native")
        configure_vllm()
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
        from rollout.backends.vllm_native import plugin

        agent_config, (config, tokenizer) = read_agent_config(folder), load_description(folder)
        if not config.architectures:
            raise InputError(f"{folder / 'config.json'}: vLLM needs it to name its `architectures`")
        device, text = pick_device(None), config.get_text_config()
        precision = pick_dtype(device, dtype)
        link = load_link(folder, tokenizer, text.hidden_size, agent_config) if agent_config else None
        super().__init__(
            folder,
            settings,
            device,
            precision,
            min(context_length(config), max_context or 1 << 30, engine.cache_tokens or 1 << 30),
            sleeps,
            hf_overrides={"architectures": [plugin.register_model(config.architectures[0])]},
            logits_processors=[plugin.processor_for(self._choose)],
            async_scheduling=False,  # the next input has to be known before the next pass is planned
            block_size=_BLOCK,
            max_num_seqs=engine.max_batch,
            max_num_batched_tokens=engine.max_batch + engine.prefill_positions(device.type),
            # vLLM keeps one block for itself.
            num_gpu_blocks_override=engine.cache_tokens and math.ceil(engine.cache_tokens / _BLOCK) + 1,
        )
        (hosted,) = self._llm.apply_model(lambda model: model)
        self._latent_ids = LatentIds(text.vocab_size, hosted.embed_tokens)
        hosted.embed = self._latent_ids.embed
        renderer = Renderer(tokenizer, stored_stops(folder, config))
        self.model = HostedModel(hosted, config, renderer, link and link.to(device, precision), agent_config)
        self._sampler = Sampler(self.model)
        self._key = plugin.REQUEST_KEY
        self._requests: dict[Sequence, str] = {}
        self._sequences: dict[str, Sequence] = {}
        self._leaving: list[Sequence] = []  # whose request cannot go on after this pass
        self._error: Exception | None = None
        self.spare_ids = _SPARE_IDS

    def step(self, ready: list[Sequence]) -> None:
        if len(self._latent_ids) > self.spare_ids + 2 * sum(len(sequence.latents) for sequence in ready):
            self.reset_cache()
        for sequence in ready:
            if sequence not in self._requests:
                self._start(sequence)
        if not self._requests:
            return
        for output in self._engine.step():
            if output.finished and output.request_id in self._sequences:
                self._leaving.append(self._sequences[output.request_id])
        while self._leaving:
            self.cancel(self._leaving.pop())
        if error := self._error:
            self._error = None
            raise error

    def cancel(self, sequence: Sequence) -> None:
        if request_id := self._requests.pop(sequence, None):
            del self._sequences[request_id]
            self._engine.abort_request([request_id])

    def reset_cache(self) -> None:
        for sequence in list(self._requests):
            self.cancel(sequence)
        super().reset_cache()
        self._latent_ids.clear()
        self._sampler.reset_cache()

    def _start(self, sequence: Sequence) -> None:
        request_id = self._requests[sequence] = next(self._ids)
        self._sequences[request_id] = sequence
        prompt = {"prompt_token_ids": [self._id(sequence, position) for position in range(len(sequence.ids))]}
        self._add(request_id, prompt, temperature=0, max_tokens=None, extra_args={self._key: request_id})

    def _id(self, sequence: Sequence, position: int) -> int:
        token = sequence.ids[position]
        return token if token >= 0 else self._latent_ids.of(sequence.latents[position])

    def _choose(self, requests: list[str], positions: list[int], hidden: Tensor) -> list[int]:
        """Runs inside vLLM's step, which an exception would leave half done; so that is raised afterwards."""
        sequences = [self._sequences[request_id] for request_id in requests]
        rows = [row for row, sequence in enumerate(sequences) if positions[row] == len(sequence.ids) - 1]
        try:
            with torch.inference_mode():
                self._sampler.advance([sequences[row] for row in rows], hidden[rows].to(self.model.head.weight.dtype))
        except Exception as error:
            self._error, self._leaving = error, sequences
            return [0] * len(sequences)
        for row in rows:
            sequence = sequences[row]
            # A span that is cut at its limit adds two ids, and vLLM takes them in turn. More is a notice to prefill.
            if sequence.mode not in self.modes or sequence.stale or len(sequence.ids) - positions[row] > 3:
                self._leaving.append(sequence)
                sequence.stale = False
        leaving = set(self._leaving)
        return [
            0 if sequence in leaving else self._id(sequence, position + 1)
            for sequence, position in zip(sequences, positions, strict=True)
        ]
