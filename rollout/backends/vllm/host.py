"""Both vLLM back ends start vLLM and check it, keep a request for each sequence, and replace the weights."""

import copy
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from hybridlink.config.backend import vllm_problem
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.agent_config import Link
from hybridlink.model.checkpoint import backbone_folder
from hybridlink.model.renderer import Renderer
from rollout.backends.vllm import check
from rollout.backends.vllm.core import Core, configure_vllm
from rollout.backends.vllm.latent_ids import LatentIds
from rollout.backends.vllm.launch import Launch
from rollout.backends.vllm.protocol import Report, Vocabulary, start_of, state_of
from rollout.engine.logit_processors import allowed_tokens
from rollout.engine.sampler import NOT_FINITE
from rollout.engine.sequence import Mode, Sequence

_SPARE_LATENTS = 1 << 15  # This many vectors may outlive their sequences, for a later turn's prefix cache hits.


def require_vllm(backend: str, option: str = "--rollout.backend") -> None:
    if problem := vllm_problem():
        raise InputError(f"{option} {backend} {problem}, or use {option} hf")


def advance(
    sequence: Sequence, position: int, token: int, report: Report, latent_ids: LatentIds, dtype: torch.dtype
) -> bool:
    """Give the step at `position` to its sequence. Return whether vLLM's request still matches the sequence."""
    logprob = report.logprobs[0]
    if position < len(sequence.ids):  # The rules have already added `</latent>` to a span at its limit.
        return sequence.ids[position] == token
    if report.assumed != state_of(sequence):
        return False
    if not math.isfinite(logprob):
        raise RunStopped(NOT_FINITE)
    if sequence.request.top_logprobs and sequence.mode is Mode.TEXT:
        sequence.top_logprobs.append(report.top_logprobs(sequence.request.top_logprobs))
    if sequence.mode is Mode.TEXT:
        sequence.append_token(token, logprob)
        return sequence.ids[position:] == [token]  # The rules may have added a notice.
    vector = torch.from_numpy(report.latent.copy()).view(dtype)
    if thinks := token >= sequence.renderer.size:
        latent_ids.adopt(vector, token)
    if sequence.is_merging:
        sequence.append_chunk(report.chunk, logprob, vector)
    else:
        if sequence.may_exit and sequence.span.exit_rule == "sampled":
            sequence.record_choice(logprob)
        sequence.think(vector) if thinks else sequence.exit_span()
    rewritten, sequence.stale = sequence.stale, False
    return not rewritten


@dataclass
class _Running:
    sequence: Sequence
    request: Any  # This is the record that vLLM's scheduler keeps.
    position: int  # The next output is for this position.


class VllmHost:
    modes: tuple[Mode, ...]

    def __init__(self, launch: Launch, renderer: Renderer, link: Link | None = None, thinks: bool = False) -> None:
        """With `thinks`, requests are expected to take latent steps, so the link is compiled at the start."""
        configure_vllm()
        self._launch, self._renderer, self._link, self._thinks = launch, renderer, link, thinks
        self._request_ids: dict[Sequence, str] = {}
        self._running: dict[str, _Running] = {}
        self._ages: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()  # vLLM preempts the youngest first.
        self._constraints: dict[str, Callable[[], np.ndarray]] = {}
        self._arrivals = itertools.count()
        self._latents_in_use = 0
        self.latent_ids, self.spare_latents = LatentIds(), _SPARE_LATENTS
        self.cached_positions = self.preemptions = self.requests_made = 0
        self.core = Core(launch.folder, launch.device, **launch.arguments())
        self.capacity: int = self.core.config.model_config.max_model_len
        self._take_over_sampling()

    def describe(self) -> str:
        config = self.core.config
        scheduling = "asynchronous" if config.scheduler_config.async_scheduling else "synchronous"
        graphs = config.compilation_config.cudagraph_mode.name
        return f"V2 model runner, {scheduling} scheduling, CUDA graphs {graphs}"

    def step(self, ready: list[Sequence]) -> None:
        self._step(ready, wait=True)

    def cancel(self, sequence: Sequence) -> None:
        if request_id := self._request_ids.pop(sequence, None):
            del self._running[request_id]
            self._constraints.pop(request_id, None)
            self.core.abort(request_id)

    def reset_cache(self) -> None:
        """Unfinished sequences are computed again at their next step."""
        self._stop_requests()
        self.core.reset_prefix_cache()
        self.latent_ids.clear()
        self.core.call("reset_latents")

    def sleep(self) -> None:
        """Leave the GPU. The weights are lost, so a sync of them all has to come before the next step."""
        self._stop_requests()
        self.core.call("free_step")
        self.core.sleep()

    def start_sync(self, wake: bool) -> None:
        self._stop_requests()
        if wake:
            self.core.wake()
        self.core.call("start_reloading")

    def load(self, weights: dict[str, Tensor]) -> None:
        """Take a bucket of the backbone's weights, whose memory is the caller's again afterwards."""
        if weights:
            self.core.send("reload", weights)

    def finish_sync(self) -> None:
        """The link is taken from the model, where the caller has updated it."""
        self.core.call("finish_reloading")
        if self._link:
            self.core.send("load_link", dict(self._link.named_parameters()))
        self.reset_cache()

    def _take_over_sampling(self) -> None:
        """Put our step in place of vLLM's sampler, and check it. A check that fails raises `RunStopped`."""
        core, renderer = self.core, self._renderer
        check.check_latent_inputs(core, self._prompt, renderer.anchors, decoded=bool(self._link))
        vocabulary = Vocabulary(renderer.size, renderer.anchors, tuple(renderer.stop_ids))
        core.call("take_over_sampling", vocabulary, self._link and copy.deepcopy(self._link).cpu())
        check.check_sampling(core, thinks=self._thinks)
        if self._launch.sleeps:
            check.check_unchanged(core, self._sleep_and_reload)
        self.reset_cache()

    def _sleep_and_reload(self) -> None:
        self.sleep()
        self.start_sync(wake=True)
        with backbone_folder(self._launch.folder) as visible:
            self.core.call("reload_checkpoint", str(visible))
        self.finish_sync()

    def _step(self, ready: list[Sequence], wait: bool) -> None:
        self._drop_old_latents()
        for sequence in ready:
            if sequence not in self._request_ids and sequence.mode in self.modes:
                self._add(sequence)
        if not self._running:
            return
        try:
            self.core.step(self._receive, self._constraints, wait)
        except BaseException:  # The other outputs are lost, so the requests are ahead of their sequences.
            for sequence in list(self._request_ids):
                self.cancel(sequence)
            raise
        # A request that vLLM resumed would lack its state and its newest vectors, so a new one takes its place.
        for running in [running for running in self._running.values() if running.request.num_preemptions]:
            self.preemptions += 1
            self.cancel(running.sequence)

    def _add(self, sequence: Sequence) -> None:
        if len(sequence.ids) >= self.capacity:
            advice = (
                "raise engine.cache_tokens, vllm.gpu_memory_utilization or vllm.tensor_parallel, or set max_context"
            )
            return sequence.fail(
                InputError(f"vLLM's cache holds {self.capacity} positions, which is too few: {advice}")
            )
        if sequence.request.latent_turn or sequence.request.past:
            return sequence.fail(
                InputError("a turn that hands on its KV cache cannot run in vLLM; use the hf back end")
            )
        age = self._ages.setdefault(sequence, next(self._arrivals))
        ids = self._prompt(sequence.ids, sequence.latents)
        request = self.core.add(ids, start_of(sequence), min(sequence.room, self.capacity), age)
        self._request_ids[sequence] = request.request_id
        self._running[request.request_id] = _Running(sequence, request, len(sequence.ids))
        if sequence.request.allowed_tokens:
            self._constraints[request.request_id] = functools.partial(self._allowed_bits, sequence)
        self.requests_made += 1

    def _allowed_bits(self, sequence: Sequence) -> np.ndarray:
        allowed = allowed_tokens(sequence) if sequence.samples_token else None
        if sequence.error:
            self.cancel(sequence)
        mask = np.ones(self._renderer.size, dtype=bool) if allowed is None else allowed.numpy()
        return np.packbits(mask, bitorder="little")

    def _receive(self, output: Any, report: Report) -> None:
        """vLLM calls this in the middle of its step, so an error must cost only its own sequence."""
        running = self._running[output.request_id]
        sequence, token = running.sequence, output.new_token_ids[0]
        if output.prefill_stats:
            self.cached_positions += output.prefill_stats.num_cached_tokens
        try:
            goes_on = advance(sequence, running.position, token, report, self.latent_ids, self._launch.dtype)
        except Exception as error:
            sequence.fail(error)
            goes_on = False
        running.position += 1
        if output.finished or not goes_on or sequence.mode not in self.modes:
            self.cancel(sequence)

    def _prompt(self, ids: list[int], latents: dict[int, Tensor]) -> list[int]:
        ids, unsent = self.latent_ids.prompt(ids, latents)
        if unsent:  # They go as bytes, which pickle far faster than tensors do.
            vectors = torch.stack([*unsent.values()]).to(self._launch.dtype)
            self.core.tell("add_latents", [*unsent], vectors.view(torch.uint8).numpy())
        return ids

    def _drop_old_latents(self) -> None:
        if len(self.latent_ids) <= self.spare_latents + 2 * self._latents_in_use and not self.latent_ids.exhausted:
            return
        unfinished = [sequence for sequence in self._ages if sequence.mode is not Mode.DONE]
        in_use = [vector for sequence in unfinished for vector in sequence.latents.values()]
        self._latents_in_use = len(in_use)
        if self.latent_ids.exhausted:
            self.reset_cache()
        else:
            self.core.tell("retain_latents", self.latent_ids.retain(in_use))

    def _stop_requests(self) -> None:
        for sequence in list(self._request_ids):
            self.cancel(sequence)
        self.core.finish()
