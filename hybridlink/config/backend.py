"""These settings choose the back end that runs the model, and configure vLLM."""

from importlib import metadata
from typing import Literal

from pydantic import Field, PositiveInt

from hybridlink.config.loader import Settings
from hybridlink.utils.installation import VLLM_CPU, install_command, installed_version


class VllmSettings(Settings):
    tensor_parallel: PositiveInt = 1
    """vLLM spreads one copy of the model over this many GPUs."""
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    """vLLM takes this share of each GPU. By default it is fitted to the memory that is free."""
    enforce_eager: bool = False
    """Run without compilation and CUDA graphs, which starts sooner and generates more slowly."""


class RolloutVllmSettings(VllmSettings):
    """In RL a GPU may be the learner's too, whose needs the free memory at vLLM's start does not show."""

    gpu_memory_utilization: float = Field(default=0.4, gt=0, le=1)
    """vLLM takes this share of each GPU."""


# `vllm` generates text in vLLM and latent steps in transformers. `vllm_native` does both in vLLM.
BackendName = Literal["hf", "vllm", "vllm_native"]


def default_backend() -> BackendName:
    """Return the fastest back end that this machine can run: `vllm_native` on a GPU with vLLM, and otherwise `hf`."""
    if vllm_problem() or _is_cpu_build():
        return "hf"
    import torch  # Commands that only parse their settings start faster without it.

    return "vllm_native" if torch.cuda.device_count() else "hf"


def vllm_problem() -> str | None:
    """Say why the installed vLLM cannot run our back ends, and what to do. This does not import vLLM, which is slow."""
    version = installed_version("vllm")
    if not (version and version.startswith("0.32.")):
        found = f"{version} is installed" if version else "it is not installed"
        return f"needs vLLM 0.32.x, and {found}. Run `{install_command('vllm')}`"
    if _is_cpu_build() and not metadata.entry_points(group="triton.backends", name="cpu"):
        return "needs vLLM's V2 model runner, which its CPU build has only with triton-cpu. Use the GPU build on a GPU"
    return None


def _is_cpu_build() -> bool:
    return bool(installed_version(VLLM_CPU)) or "cpu" in (installed_version("vllm") or "")
