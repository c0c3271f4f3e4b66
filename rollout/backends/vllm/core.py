"""This process steps vLLM's engine core itself.

It does without vLLM's front end, which would refuse ids beyond the vocabulary, and which builds several Python
objects for every token.
"""

import functools
import itertools
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing  # This import teaches ForkingPickler to pass tensors as handles.
from torch import Tensor

from hybridlink.errors import InputError
from hybridlink.model.checkpoint import backbone_folder
from hybridlink.utils.console import log
from rollout.backends.vllm.protocol import START_KEY, Constraints, Receive, Report, Start

_GLANCE = 1e-4  # A caller waits this many seconds. Pure polling would keep the GIL from the watching thread.


def configure_vllm() -> None:
    """Call this before vLLM is imported."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The rollout worker is a process of its own already.
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    # We sample ourselves. vLLM's warm-up would go through FlashInfer, whose JIT needs ninja and nvcc on the PATH.
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")


class Core:
    """The engine core runs on a CUDA stream of its own, so that an HF model's host syncs do not wait for its passes."""

    def __init__(self, folder: Path, device: torch.device, **arguments: Any) -> None:
        from vllm.engine.arg_utils import EngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.core_client import InprocClient
        from vllm.v1.executor import Executor

        fixed: dict[str, Any] = {
            "load_format": "hybridlink",
            "worker_extension_cls": "rollout.backends.vllm.worker.Extension",
            "enable_prompt_embeds": True,  # The compiled graph then starts after the embedding.
            "enable_prefix_caching": True,
            "scheduler_cls": "rollout.backends.vllm.scheduler.ReportingScheduler",
            "scheduling_policy": "priority",
            "generation_config": "vllm",
            "skip_tokenizer_init": True,
        }
        self._device, self._accelerator = device, torch.get_device_module(device)
        self._stream = self._accelerator.Stream()
        with backbone_folder(folder) as visible, self._on_stream():
            try:
                config = EngineArgs(str(visible), **fixed, **arguments).create_engine_config(UsageContext.LLM_CLASS)
                self._client = InprocClient(config, Executor.get_class(config), log_stats=False)
            except ValueError as error:
                advice = f"vLLM cannot run {folder}; use the back end hf"
                if "memory" in str(error):
                    advice = "vLLM does not fit: change vllm.gpu_memory_utilization, lower max_context, or raise "
                    advice += "vllm.tensor_parallel"
                raise InputError(f"{advice}. It says: {' '.join(str(error).split())[:400]}") from None
        self.config = config
        self._engine: Any = self._client.engine_core
        self._remote = config.parallel_config.world_size > 1  # The workers are then processes of their own.
        self._ids = map(str, itertools.count())
        self._watcher = ThreadPoolExecutor(1, "vllm-pass")  # vLLM's futures complete only while a thread waits.
        self._watched: Future[Any] | None = None
        self._by_handle = self._remote and self._handles_work()

    @property
    def has_work(self) -> bool:
        return bool(self._engine.scheduler.has_requests() or self._engine.batch_queue)

    def add(self, ids: list[int], start: Start | None, max_tokens: int, priority: int = 0) -> Any:
        """Return the scheduler's record of the request. Without `start`, the request is for vLLM's own sampler."""
        from vllm.sampling_params import SamplingParams
        from vllm.v1.engine import EngineCoreRequest

        settings = {"max_tokens": max_tokens, "logprobs": None if start else 0, "extra_args": {START_KEY: start}}
        request = EngineCoreRequest(
            request_id=next(self._ids),
            prompt_token_ids=ids,
            sampling_params=SamplingParams(temperature=0, detokenize=False, **settings),
            priority=priority,
            arrival_time=time.time(),
            **dict.fromkeys(("mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank")),
        )
        self._client.add_request(request)
        return self._engine.scheduler.requests[request.request_id]

    def step(self, receive: Receive, constraints: Constraints | None = None, wait: bool = True) -> None:
        """Start a forward pass, and give `receive` the outputs of the pass before it.

        Without `wait`, nothing happens until that earlier pass is over.
        """
        if not wait and self._engine.batch_queue and not wait_for([self._watch()], _GLANCE).done:
            return
        self._end_watch()
        self._engine.scheduler.listen(receive, constraints or {}, functools.partial(self.tell, "allow_tokens"))
        with self._accelerator.stream(self._stream):
            self._client.get_output()
        if not wait and self._engine.batch_queue:
            self._watch()

    def abort(self, request_id: str) -> None:
        self._client.abort_requests([request_id])

    def finish(self) -> list[Report]:
        """Step until no request is left and no pass is in flight, and return the reports."""
        reports: list[Report] = []
        while self.has_work:
            self.step(lambda _, report: reports.append(report))
        return reports

    def call(self, method: str, *arguments: Any) -> Any:
        """Run a method of the worker extension on every rank. Return the first rank's result."""
        self._end_watch()
        with self._on_stream():
            return self._client.collective_rpc(method, args=arguments)[0]

    def tell(self, method: str, *arguments: Any) -> None:
        """Run such a method without waiting for the pass in flight. Workers take calls in order."""
        self._engine.model_executor.collective_rpc(method, args=arguments, non_block=self._remote)

    def send(self, method: str, tensors: dict[str, Tensor]) -> None:
        """Have every rank call `method` with a copy of `tensors`, which goes from device to device."""
        # vLLM keeps a fused layer's parts until it has them all, and the caller reuses its buffer, so this copies.
        flat = torch.cat([tensor.flatten() for tensor in tensors.values()])
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.call("receive", method, shapes, flat.dtype, _handle(flat) if self._by_handle else self.portable(flat))

    def portable(self, tensor: Tensor) -> Tensor:
        """Return `tensor` in a form that can be an argument of `call`."""
        return tensor.cpu() if self._remote else tensor

    def reset_prefix_cache(self) -> None:
        if not self._client.reset_prefix_cache():
            raise RuntimeError("vLLM kept a prefix cache that has become stale")

    def sleep(self) -> None:
        """Level 2 discards the weights, rather than copy them to main memory."""
        with self._on_stream():
            self._client.sleep(level=2)

    def wake(self) -> None:
        with self._on_stream():
            self._client.wake_up()

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        """Run rare work that shares tensors with the caller's stream."""
        self._accelerator.synchronize()
        with self._accelerator.stream(self._stream):
            yield
        self._accelerator.synchronize()

    def _watch(self) -> Future[Any]:
        self._watched = self._watched or self._watcher.submit(self._engine.batch_queue[-1][0].result)
        return self._watched

    def _end_watch(self) -> None:
        if self._watched:
            self._watched.exception()  # The step that takes the pass raises it.
            self._watched = None

    def _handles_work(self) -> bool:
        probe = torch.arange(1 << 10, device=self._device)
        if problem := self.call("try_handle", _handle(probe)):
            log.warning("vLLM's workers cannot share a tensor (%s), so weights go through main memory.", problem)
        return not problem


def _handle(tensor: Tensor) -> bytes:
    """Return a handle that another process can open: CUDA IPC, or shared memory on a CPU."""
    return bytes(ForkingPickler.dumps(tensor))
