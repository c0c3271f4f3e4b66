"""Which back end runs the model, and the settings of vLLM."""

from typing import Literal

from pydantic import Field, PositiveInt

from hybridlink.config.loader import Settings


class VllmSettings(Settings):
    tensor_parallel: PositiveInt = 1
    gpu_memory_utilization: float = Field(default=0.4, gt=0, le=1)
    enforce_eager: bool = False


# `vllm` speaks in vLLM and thinks in transformers. `vllm_native` does both in vLLM.
BackendName = Literal["hf", "vllm", "vllm_native"]


def check_backend(backend: BackendName, vllm: VllmSettings) -> None:
    if backend == "vllm_native" and vllm.tensor_parallel > 1:
        raise ValueError("vllm_native runs on one GPU for each worker; for tensor_parallel use the back end vllm")
