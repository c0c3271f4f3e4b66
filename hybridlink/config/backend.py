"""Which back end runs the model, and the settings of vLLM."""

from typing import Literal

from pydantic import Field, PositiveInt

from hybridlink.config.loader import Settings


class VllmSettings(Settings):
    tensor_parallel: PositiveInt = 1
    """GPUs over which vLLM spreads one copy of the model."""
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    """The share of each GPU that vLLM takes. By default it is fitted to the memory that is free."""
    enforce_eager: bool = False
    """Run without compilation and CUDA graphs, which starts sooner and generates more slowly."""


class RolloutVllmSettings(VllmSettings):
    """In RL a GPU may be the learner's too, whose needs the free memory at vLLM's start does not show."""

    gpu_memory_utilization: float = Field(default=0.4, gt=0, le=1)
    """The share of each GPU that vLLM takes."""


# `vllm` generates text in vLLM and latent steps in transformers. `vllm_native` does both in vLLM.
BackendName = Literal["hf", "vllm", "vllm_native"]
