"""What both vLLM back ends do: start vLLM and check it, keep a request for each sequence, and replace the weights."""

import gc
import itertools
import math
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from packaging.specifiers import SpecifierSet
from torch import Tensor

from hybridlink.errors import InputError, RunStopped
from hybridlink.model.checkpoint import backbone_folder
from hybridlink.model.link import HybridLink
from hybridlink.model.renderer import Renderer
from hybridlink.utils.console import log
from hybridlink.utils.installation import install_command, installed_version
from rollout.backends.vllm import check
from rollout.backends.vllm.core import Core, configure_vllm, has_v2_runner
from rollout.backends.vllm.latent_ids import LatentIds
from rollout.backends.vllm.launch import Launch
from rollout.backends.vllm.protocol import Report, Vocabulary, start_of, state_of
from rollout.engine.sequence import Mode, Sequence

_VERSIONS = {"vllm": (SpecifierSet(">=0.32"), "0.32 or later"), "vllm_native": (SpecifierSet("==0.32.*"), "0.32.x")}
_SPARE_LATENTS = 1 << 15  # vectors that may outlive their sequences, for a later turn to find in the prefix cache


def require_vllm(backend: str, option: str = "--rollout.backend") -> None:
    version, (allowed, in_words) = installed_version("vllm"), _VERSIONS[backend]
    if not (version and allowed.contains(version, prereleases=True)):
        found = f"{version} is installed" if version else "it is not installed"
        raise InputError(
            f"{option} {backend} needs vLLM {in_words}, and {found}. "
            f"Run `{install_command('vllm')}`, or use {option} hf"
        )


@dataclass
class _Running:
    sequence: Sequence
    request: Any  # the scheduler's
    position: int  # that the next output is for


class VllmHost:
    modes: tuple[Mode, ...]
    core: Core

    def __init__(self, launch: Launch, renderer: Renderer, link: HybridLink | None = None) -> None:
        configure_vllm()
        self._launch, self._renderer, self._link = launch, renderer, link
        self._request_ids: dict[Sequence, str] = {}
        self._running: dict[str, _Running] = {}
        self._ages: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()  # under pressure the youngest gives way
        self._arrivals = itertools.count()
        self._latents_in_use = 0
        self.latent_ids, self.spare_latents = LatentIds(), _SPARE_LATENTS
        self.cached_positions = self.preemptions = self.requests_made = 0
        if not (has_v2_runner() and self._starts_on_v2()):
            self._start(on_v2=False)

    def describe(self) -> str:
        config = self.core.config
        scheduling = "asynchronous" if config.scheduler_config.async_scheduling else "synchronous"
        graphs = config.compilation_config.cudagraph_mode.name
        return f"V{1 + self.core.on_v2} model runner, {scheduling} scheduling, CUDA graphs {graphs}"

    def step(self, ready: list[Sequence]) -> None:
        self._step(ready, wait=True)

    def cancel(self, sequence: Sequence) -> None:
        if request_id := self._request_ids.pop(sequence, None):
            del self._running[request_id]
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
        self._send_link()
        self.reset_cache()

    def _starts_on_v2(self) -> bool:
        try:
            self._start(on_v2=True)
            return True
        except InputError:
            raise
        except Exception as error:
            log.warning("vLLM's V2 model runner failed its check at start-up, so V1 is used: %s", repr(error)[:500])
        if "core" in vars(self):
            vars(self).pop("core").close()
        self.latent_ids.clear()
        gc.collect()
        return False

    def _start(self, on_v2: bool) -> None:
        core = self.core = self._launch.start(on_v2)
        config, anchors = core.config.model_config, self._renderer.anchors
        self.capacity: int = config.max_model_len
        expected = check.stock_logprob(core)
        core.call("take_over_sampling", Vocabulary(config.get_vocab_size(), anchors), False)  # as vLLM's sampler has it
        check.check_text(core, self._prompt, expected)
        core.call("take_over_sampling", Vocabulary(self._renderer.size, anchors), bool(self._link))
        if self._link:
            self._send_link()
            check.check_thoughts(core, self._prompt)
        check.check_sampling(core)
        if on_v2 and self._launch.sleeps:
            check.check_unchanged(core, self._sleep_and_reload)
        self.reset_cache()

    def _sleep_and_reload(self) -> None:
        self.sleep()
        self.start_sync(wake=True)
        with backbone_folder(self._launch.folder) as visible:
            self.core.call("reload_checkpoint", str(visible))
        self.finish_sync()

    def _send_link(self) -> None:
        if self._link:
            weights = self._link.state_dict()
            self.core.send("load_link", {name: weights[name] for name in weights if not name.startswith("reader.")})

    def _step(self, ready: list[Sequence], wait: bool) -> None:
        self._drop_old_latents()
        for sequence in ready:
            if sequence not in self._request_ids and sequence.mode in self.modes:
                self._add(sequence)
        if not self._running:
            return
        try:
            outputs = self.core.step(wait)
            for output, report in zip(outputs, self.core.reports(outputs), strict=True):
                running = self._running[output.request_id]
                if output.prefill_stats:
                    self.cached_positions += output.prefill_stats.num_cached_tokens
                if not self._receive(running, output.new_token_ids[0], report) or output.finished:
                    self.cancel(running.sequence)
        except BaseException:  # the other outputs are lost, so the requests are ahead of their sequences
            for sequence in list(self._request_ids):
                self.cancel(sequence)
            raise
        # Resumed by vLLM, a request would lack its state and its newest vectors. A new one takes its place.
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
        self.requests_made += 1

    def _receive(self, running: _Running, token: int, report: Report) -> bool:
        """Give an output to its sequence. Returns whether the request is still the way to go on."""
        sequence, position, logprob = running.sequence, running.position, float(report.logprob[0])
        running.position += 1
        if position < len(sequence.ids):  # the `</latent>` that the rules add to a span at its limit
            return sequence.ids[position] == token
        if report.assumed != state_of(sequence):
            return False
        if not math.isfinite(logprob):
            sequence.fail(RunStopped(check.NOT_FINITE))
            return False
        if sequence.mode is Mode.TEXT:
            sequence.append_token(token, logprob)
            return sequence.mode in self.modes and sequence.ids[position:] == [token]  # the rules may add a notice
        if sequence.may_exit and sequence.span.exit_rule == "sampled":
            sequence.record_choice(logprob)
        if token == self._renderer.end_latent:
            sequence.exit_span()
        else:
            vector = torch.from_numpy(report.latent.copy()).view(self._launch.dtype)
            self.latent_ids.adopt(vector, token)
            sequence.think(vector)
        rewritten, sequence.stale = sequence.stale, False
        return sequence.mode in self.modes and not rewritten

    def _prompt(self, ids: list[int], latents: dict[int, Tensor]) -> list[int]:
        ids, unsent = self.latent_ids.prompt(ids, latents)
        if unsent:  # as bytes, which pickle far faster than tensors do
            vectors = torch.stack([*unsent.values()]).to(self._launch.dtype)
            self.core.tell("add_latents", [*unsent], vectors.view(torch.uint8).numpy())
        return ids

    def _drop_old_latents(self) -> None:
        if len(self.latent_ids) <= self.spare_latents + 2 * self._latents_in_use and not self.latent_ids.exhausted:
            return
        in_use = [vector for one in self._ages if one.mode is not Mode.DONE for vector in one.latents.values()]
        self._latents_in_use = len(in_use)
        # V1's sampler picks an id from a row of scores, so there the ids have to stay small.
        if self.latent_ids.exhausted or (self._link and not self.core.on_v2):
            self.reset_cache()
        else:
            self.core.tell("retain_latents", self.latent_ids.retain(in_use))

    def _stop_requests(self) -> None:
        for sequence in list(self._request_ids):
            self.cancel(sequence)
        self.core.finish()
