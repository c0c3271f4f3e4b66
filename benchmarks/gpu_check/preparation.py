"""The part `models`: writes the two checkpoints, and measures how much error rounding may explain."""

from pathlib import Path

import torch

from benchmarks.gpu_check.agreement import rounding_bounds
from benchmarks.gpu_check.models import make_model, make_tokenizer
from benchmarks.gpu_check.part import Part
from benchmarks.gpu_check.scale import Shape
from hybridlink.model.checkpoint import save_model
from hybridlink.model.devices import pick_device, pick_dtype
from hybridlink.model.hybrid import AgentConfig, HybridModel
from hybridlink.model.weights import weights_to_save
from hybridlink.utils.files import new_folder


def prepare(part: Part) -> None:
    device, scale = pick_device(), part.scale
    dtype = pick_dtype(device)
    part.record(dtype=str(dtype))
    bounds = rounding_bounds(*make_model(scale.generating, device, dtype), scale.generating)
    part.record(bounds=bounds._asdict())
    part.check("rounding_is_small", bounds.margin < 1)  # a logit's spread; beyond it, wrong tokens would pass
    save(scale.generating, device, dtype, part.model("generating"))
    save(scale.training, device, dtype, part.model("training"))


def save(shape: Shape, device: torch.device, dtype: torch.dtype, path: Path) -> None:
    backbone, link = make_model(shape, device, dtype)
    model = HybridModel(backbone, make_tokenizer(shape), link, AgentConfig(system_prompt=""))
    with new_folder(path) as folder:
        save_model(model, weights_to_save(model, dtype), folder)
