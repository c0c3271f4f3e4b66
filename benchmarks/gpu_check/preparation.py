"""The part `models` writes the three checkpoints, and measures how much error rounding may explain."""

from pathlib import Path

import torch

from benchmarks.gpu_check.agreement import rounding_bounds
from benchmarks.gpu_check.models import make_cycle_model, make_model, make_tokenizer
from benchmarks.gpu_check.part import Part
from benchmarks.gpu_check.scale import Shape
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import save_model
from hybridlink.model.devices import pick_device, pick_dtype
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.weights import weights_to_save
from hybridlink.utils.files import new_folder


def prepare(part: Part) -> None:
    device, scale = pick_device(), part.scale
    dtype = pick_dtype(device)
    part.record(dtype=str(dtype))
    bounds = rounding_bounds(*make_model(scale.generating, device, dtype), scale.generating)
    part.record(bounds=bounds._asdict())
    part.check("rounding_is_small", bounds.margin < 1)  # Beyond a logit's spread, wrong tokens would pass.
    save(scale.generating, device, dtype, part.model("generating"))
    save(scale.training, device, dtype, part.model("training"))
    _write(make_cycle_model(scale.training, device, dtype), dtype, part.model("cycle"))


def save(shape: Shape, device: torch.device, dtype: torch.dtype, path: Path) -> None:
    backbone, link = make_model(shape, device, dtype)
    _write(HybridModel(backbone, make_tokenizer(shape), link, AgentConfig(system_prompt="")), dtype, path)


def _write(model: HybridModel, dtype: torch.dtype, path: Path) -> None:
    with new_folder(path) as folder:
        save_model(model, weights_to_save(model, dtype), folder)
