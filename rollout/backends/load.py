"""Loading a model onto a back end."""

from pathlib import Path

from hybridlink.config.backend import BackendName, VllmSettings
from hybridlink.config.generation import EngineSettings
from hybridlink.model.checkpoint import load_model
from hybridlink.model.hybrid import HybridModel
from rollout.backends.vllm.backend import SplitVllm
from rollout.backends.vllm_native.backend import NativeVllm


def load_backend(
    folder: Path,
    backend: BackendName,
    vllm: VllmSettings,
    engine: EngineSettings,
    max_context: int | None,
    device: str | None = None,
    dtype: str | None = None,
    sleeps: bool = False,
) -> tuple[HybridModel, SplitVllm | NativeVllm | None]:
    if backend == "vllm_native":
        native = NativeVllm(folder, vllm, engine, max_context, sleeps, dtype)
        return native.model, native
    model = load_model(folder, device, dtype).requires_grad_(False)
    return model, SplitVllm(model, folder, vllm, max_context, sleeps) if backend == "vllm" else None
