"""This module loads a model onto a back end."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from hybridlink.config.backend import BackendName, VllmSettings
from hybridlink.config.generation import EngineSettings
from hybridlink.errors import InputError
from hybridlink.model.backbone import cache_obstacle
from hybridlink.model.checkpoint import load_description, load_model, locate
from hybridlink.model.hybrid import HybridModel
from rollout.backends.vllm.backend import SplitVllm
from rollout.backends.vllm_native.backend import NativeVllm

S = TypeVar("S", bound=Any)


def fit_backend(settings: S, models: Iterable[str | Path], needs_hf: bool = False) -> S:
    """Return `settings` with `hf` in place of a default back end that cannot serve them. A named back end stays.

    Only `hf` takes a `device`, speculative decoding, and models whose cache vLLM cannot continue.
    """
    if settings.backend == "hf" or "backend" in settings.model_fields_set:
        return settings
    needs_hf |= bool(getattr(settings, "device", None)) or getattr(settings, "draft", None) in ("link", "ngram")
    if needs_hf or any(cache_obstacle(load_description(locate(model, weights=False))[0]) for model in models):
        return settings.model_copy(update={"backend": "hf"})
    return settings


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
    if backend != "hf" and (obstacle := cache_obstacle(load_description(folder)[0])):
        raise InputError(f"the back end {backend} cannot run {folder}, because {obstacle}; use the back end hf")
    if backend == "vllm_native":
        native = NativeVllm(folder, vllm, engine, max_context, sleeps, dtype)
        return native.model, native
    model = load_model(folder, device, dtype).requires_grad_(False)
    return model, SplitVllm(model, folder, vllm, max_context, sleeps) if backend == "vllm" else None
