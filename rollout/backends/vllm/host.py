"""A vLLM engine in this process: starting it, putting it to sleep, and replacing its weights."""

import itertools
import os
from pathlib import Path
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from torch import Tensor

from hybridlink.config.backend import VllmSettings
from hybridlink.errors import InputError
from hybridlink.model.checkpoint import backbone_folder
from hybridlink.utils.installation import install_command, installed_version

# The native back end relies on how the V1 model runner calls a model, so it takes only what it was tested on.
_VERSIONS = {"vllm": (SpecifierSet(">=0.32"), "0.32 or later"), "vllm_native": (SpecifierSet("==0.32.*"), "0.32.x")}


def require_vllm(backend: str, option: str = "--rollout.backend") -> None:
    version, (allowed, in_words) = installed_version("vllm"), _VERSIONS[backend]
    if not (version and allowed.contains(version, prereleases=True)):
        found = f"{version} is installed" if version else "it is not installed"
        raise InputError(
            f"{option} {backend} needs vLLM {in_words}, and {found}. "
            f"Run `{install_command('vllm')}`, or use {option} hf"
        )


def configure_vllm() -> None:
    """Call this before vLLM is imported."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the worker is a process of its own already
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    # Without a tokenizer it warns, with a traceback, at each start.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


class VllmHost:
    def __init__(
        self,
        folder: Path,
        settings: VllmSettings,
        device: torch.device,
        dtype: torch.dtype,
        context: int,
        sleeps: bool,
        **arguments: Any,
    ) -> None:
        configure_vllm()
        from vllm import LLM

        self.context = context
        on_gpu = {"gpu_memory_utilization": settings.gpu_memory_utilization, "enable_sleep_mode": sleeps}
        with backbone_folder(folder) as visible:
            self._llm = LLM(
                str(visible),
                dtype=str(dtype).removeprefix("torch."),
                max_model_len=context,
                tensor_parallel_size=settings.tensor_parallel,
                distributed_executor_backend="mp" if settings.tensor_parallel > 1 else None,
                enforce_eager=settings.enforce_eager or device.type == "cpu",
                enable_prompt_embeds=True,
                enable_prefix_caching=True,
                generation_config="vllm",
                skip_tokenizer_init=True,
                worker_extension_cls="rollout.backends.vllm.weights.WeightReceiver",
                **(on_gpu if device.type == "cuda" else {}),
                **arguments,
            )
        self._engine = self._llm.llm_engine
        self._ids = map(str, itertools.count())

    def sleep(self) -> None:
        self._llm.sleep(level=1)

    def start_sync(self, wake: bool) -> None:
        if wake:
            self._llm.wake_up()
        self._llm.collective_rpc("start_receiving")

    def load(self, weights: dict[str, Tensor]) -> None:
        self._llm.collective_rpc("receive", args=(list(weights.items()),))

    def finish_sync(self) -> None:
        self._llm.collective_rpc("finish_receiving")
        self.reset_cache()

    def reset_cache(self) -> None:
        if not self._llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM kept a prefix cache that has become stale")

    def _add(self, request_id: str, prompt: dict[str, Any], **parameters: Any) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        fixed = {"ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.DELTA}
        rendered = self._engine.renderer.render_cmpl([prompt])[0]
        self._engine.add_request(request_id, rendered, SamplingParams(**parameters, **fixed))
