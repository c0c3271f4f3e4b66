"""vLLM's engine core, stepped from this process.

It is driven without vLLM's front end, which would refuse ids beyond the vocabulary, and which builds several Python
objects for every token.
"""

import gc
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
import torch.multiprocessing  # it teaches ForkingPickler to pass tensors as handles
from torch import Tensor

from hybridlink.errors import InputError
from hybridlink.model.checkpoint import backbone_folder
from hybridlink.utils.console import log
from rollout.backends.vllm.protocol import START_KEY, Report, Start

_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"
_GLANCE = 1e-4  # seconds. A caller that only polled would keep the GIL from the thread that watches the pass


def configure_vllm() -> None:
    """Call this before vLLM is imported."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the worker is a process of its own already
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    # We sample ourselves. vLLM's warm-up would go through FlashInfer, whose JIT needs ninja and nvcc on the PATH.
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")


def has_v2_runner() -> bool:
    """It needs Triton, which vLLM's CPU build lacks, and the user may have turned it off."""
    from vllm import envs
    from vllm.triton_utils import HAS_TRITON

    return HAS_TRITON and getattr(envs, _RUNNER) is not False


def _use_runner(on_v2: bool) -> None:
    from vllm import envs

    envs.disable_envs_cache()  # an engine that has started leaves them cached
    os.environ[_RUNNER] = str(int(on_v2))


class Core:
    """It runs on a CUDA stream of its own, so that an HF model's host syncs do not wait for its passes."""

    def __init__(self, folder: Path, device: torch.device, on_v2: bool, **arguments: Any) -> None:
        from vllm.engine.arg_utils import EngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.core_client import InprocClient
        from vllm.v1.executor import Executor

        _use_runner(on_v2)
        fixed: dict[str, Any] = {
            "load_format": "hybridlink",
            "worker_extension_cls": "rollout.backends.vllm.worker.Extension",
            "enable_prompt_embeds": True,  # so that the compiled graph starts after the embedding
            "enable_prefix_caching": True,
            "async_scheduling": None if on_v2 else False,  # V1's step reports to the host before the next pass
            "scheduling_policy": "priority",
            "generation_config": "vllm",
            "skip_tokenizer_init": True,
        }
        self._device, self._accelerator = device, torch.get_device_module(device)
        self._stream = self._accelerator.Stream()
        with backbone_folder(folder) as visible, self._on_stream():
            config = EngineArgs(str(visible), **fixed, **arguments).create_engine_config(UsageContext.LLM_CLASS)
            try:
                self._client = InprocClient(config, Executor.get_class(config), log_stats=False)
            except ValueError as error:
                if "memory" not in str(error):
                    raise
                raise InputError(
                    "vLLM does not fit: change vllm.gpu_memory_utilization, lower max_context, or raise "
                    f"vllm.tensor_parallel. It says: {str(error).splitlines()[0]}"
                ) from None
        self.config, self.on_v2 = config, on_v2
        self._engine: Any = self._client.engine_core
        self._remote = config.parallel_config.world_size > 1  # the workers are processes of their own
        self._ids = map(str, itertools.count())
        self._watcher = ThreadPoolExecutor(1, "vllm-pass")  # vLLM's futures complete only while someone waits
        self._watched: Future[Any] | None = None
        self._by_handle = self._remote and self._handles_work()

    @property
    def has_work(self) -> bool:
        return bool(self._engine.scheduler.has_requests() or self._engine.batch_queue)

    def add(self, ids: list[int], start: Start | None, max_tokens: int, priority: int = 0) -> Any:
        """Returns the scheduler's record of the request. `start` is for our step, and None for vLLM's own sampler."""
        from vllm.sampling_params import SamplingParams
        from vllm.v1.engine import EngineCoreRequest

        logprobs = 0 if self.on_v2 or not start else None
        request = EngineCoreRequest(
            request_id=next(self._ids),
            prompt_token_ids=ids,
            sampling_params=SamplingParams(
                temperature=0, max_tokens=max_tokens, logprobs=logprobs, detokenize=False, extra_args={START_KEY: start}
            ),
            priority=priority,
            arrival_time=time.time(),
            **dict.fromkeys(("mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank")),
        )
        self._client.add_request(request)
        return self._engine.scheduler.requests[request.request_id]

    def step(self, wait: bool = True) -> list[Any]:
        """Start a forward pass. With asynchronous scheduling, the outputs are those of the pass before it.

        Without `wait`, nothing happens until that earlier pass is over.
        """
        if not wait and self._engine.batch_queue and not wait_for([self._watch()], _GLANCE).done:
            return []
        self._end_watch()
        with self._accelerator.stream(self._stream):
            outputs = self._client.get_output().outputs
        if not wait and self._engine.batch_queue:
            self._watch()
        return outputs

    def reports(self, outputs: list[Any]) -> list[Report]:
        """What our step said with each output of the last `step`."""
        if self.on_v2:
            return [Report(*(part[0] for part in output.new_logprobs[:3])) for output in outputs]
        by_request = self.call("last_reports") if outputs else {}
        return [by_request[output.request_id] for output in outputs]

    def abort(self, request_id: str) -> None:
        self._client.abort_requests([request_id])

    def finish(self) -> list[Any]:
        """Step until no request is left and no pass is in flight."""
        outputs = []
        while self.has_work:
            outputs += self.step()
        return outputs

    def call(self, method: str, *arguments: Any) -> Any:
        """Run a method of the worker extension on every rank. Returns the first rank's result."""
        self._end_watch()
        with self._on_stream():
            return self._client.collective_rpc(method, args=arguments)[0]

    def tell(self, method: str, *arguments: Any) -> None:
        """The same, for work on the host, without waiting for the pass in flight. Workers take calls in order."""
        self._engine.model_executor.collective_rpc(method, args=arguments, non_block=self._remote)

    def send(self, method: str, tensors: dict[str, Tensor]) -> None:
        """Have every rank call `method` with a copy of `tensors`, which goes from device to device."""
        # A copy, since vLLM holds on to a fused layer's parts until it has them all, and the caller reuses its buffer.
        flat = torch.cat([tensor.flatten() for tensor in tensors.values()]).to(self.config.model_config.dtype)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.call("receive", method, shapes, _handle(flat) if self._by_handle else self.portable(flat))

    def portable(self, tensor: Tensor) -> Tensor:
        """`tensor` as an argument of `call`."""
        return tensor.cpu() if self._remote else tensor

    def reset_prefix_cache(self) -> None:
        if not self._client.reset_prefix_cache():
            raise RuntimeError("vLLM kept a prefix cache that has become stale")

    def sleep(self) -> None:
        """Level 2 discards the weights. The fallback keeps to level 1, which copies them to main memory."""
        with self._on_stream():
            self._client.sleep(level=2 if self.on_v2 else 1)

    def wake(self) -> None:
        with self._on_stream():
            self._client.wake_up()

    def close(self) -> None:
        self._watcher.shutdown(wait=False)
        self._client.shutdown()
        gc.unfreeze()  # vLLM hides all that it built from the collector

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        """For rare work that shares tensors with the caller's stream."""
        self._accelerator.synchronize()
        with self._accelerator.stream(self._stream):
            yield
        self._accelerator.synchronize()

    def _watch(self) -> Future[Any]:
        self._watched = self._watched or self._watcher.submit(self._engine.batch_queue[-1][0].result)
        return self._watched

    def _end_watch(self) -> None:
        if self._watched:
            self._watched.exception()  # the step that takes the pass raises it
            self._watched = None

    def _handles_work(self) -> bool:
        probe = torch.arange(1 << 10, device=self._device)
        if problem := self.call("try_handle", _handle(probe)):
            log.warning("vLLM's workers cannot share a tensor (%s), so weights go through main memory.", problem)
        return not problem


def _handle(tensor: Tensor) -> bytes:
    """For another process to open: CUDA IPC, or shared memory on a CPU."""
    return bytes(ForkingPickler.dumps(tensor))
