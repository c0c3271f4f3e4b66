"""Text spans on unpatched vLLM.

Each stretch of speaking is one request, whose prompt mixes ids and latent vectors. Its tokens pass through
`Sequence.append_token` like any others, and the request is aborted as soon as the rules call for something else.
So vLLM knows nothing of the rules, and an episode is the same whichever back end spoke.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hybridlink.config.backend import VllmSettings
from hybridlink.errors import InputError
from hybridlink.model.hybrid import HybridModel
from rollout.backends.vllm.host import VllmHost, require_vllm
from rollout.engine.sequence import Mode, Sequence


@dataclass(frozen=True)
class _Stretch:
    request_id: str
    logit_mask: int
    start: int


class SplitVllm(VllmHost):
    modes = (Mode.TEXT,)

    def __init__(
        self, model: HybridModel, folder: Path, settings: VllmSettings, max_context: int | None, sleeps: bool = False
    ) -> None:
        require_vllm("vllm")
        self._dtype = model.head.weight.dtype
        rows, self._width = model.head.weight.shape
        self._spare_rows = range(model.renderer.size, rows)
        context = min(model.max_context, max_context or model.max_context)
        # The log-probs are those after logit_mask and temperature, as the learner replays them.
        super().__init__(
            folder, settings, model.device, self._dtype, context, sleeps, logprobs_mode="processed_logprobs"
        )
        self._running: dict[Sequence, _Stretch] = {}
        self.cached_positions = 0  # that the prefix cache has served

    def step(self, ready: list[Sequence]) -> None:
        for sequence in ready:
            if sequence not in self._running:
                self._start(sequence)
        if not self._running:
            return
        by_id = {stretch.request_id: sequence for sequence, stretch in self._running.items()}
        for output in self._engine.step():
            if output.request_id in by_id:
                self._receive(by_id[output.request_id], output)

    def cancel(self, sequence: Sequence) -> None:
        if stretch := self._running.pop(sequence, None):
            self._engine.abort_request([stretch.request_id])

    def _start(self, sequence: Sequence) -> None:
        sampling = sequence.request.sampling
        if sampling.repetition_penalty != 1:
            raise InputError("the vLLM back end has no repetition penalty: it would count latent steps as tokens")
        # Always the mixed form: a prompt of ids alone hashes differently, and would miss the prefix cache.
        vectors = torch.zeros(len(sequence.ids), self._width, dtype=self._dtype)
        for position, latent in sequence.latents.items():
            vectors[position] = latent
        prompt = {
            "prompt_embeds": vectors,
            "prompt_token_ids": [max(token, 0) for token in sequence.ids],
            "prompt_is_token_ids": [token >= 0 for token in sequence.ids],
        }
        banned = [anchor for bit, anchor in enumerate(sequence.renderer.anchors) if sequence.logit_mask >> bit & 1]
        banned = [anchor for anchor in banned if anchor >= 0]  # a model may have no anchors
        stretch = self._running[sequence] = _Stretch(next(self._ids), sequence.logit_mask, len(sequence.ids))
        self._add(
            stretch.request_id,
            prompt,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            seed=sequence.rng.getrandbits(31),
            max_tokens=sequence.room,
            logit_bias=dict.fromkeys([*banned, *self._spare_rows], -math.inf),
            logprobs=0,
        )

    def _receive(self, sequence: Sequence, output: Any) -> None:
        stretch, completion = self._running[sequence], output.outputs[0]
        if len(sequence.ids) == stretch.start:
            self.cached_positions += output.num_cached_tokens or 0
        for token, logprobs in zip(completion.token_ids, completion.logprobs, strict=True):
            expected = len(sequence.ids) + 1  # unless the rules add a result of their own, such as a notice
            sequence.append_token(token, logprobs[token].logprob)
            if (
                sequence.mode is not Mode.TEXT
                or sequence.logit_mask != stretch.logit_mask
                or len(sequence.ids) != expected
            ):
                return self.cancel(sequence)
        if output.finished:
            self.cancel(sequence)
