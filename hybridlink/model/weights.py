"""Which weights train, and how they turn back into those of a plain model."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from hybridlink.config.run import RunSettings
from hybridlink.errors import InputError
from hybridlink.model.hybrid import HybridModel

LINK_PREFIX = "hybridlink."
_TRAINABLE = "trainable.safetensors"
_BUCKET_BYTES = 128 << 20

Bucket = dict[str, tuple[str, np.ndarray]]  # name -> dtype, bytes


def make_trainable(model: HybridModel, config: RunSettings, *, backbone: bool, link: bool, sharded: bool) -> None:
    """Choose what learns. Those weights are kept in fp32 whatever the precision of the rest."""
    assert model.link is not None
    model.requires_grad_(backbone)
    if backbone and config.lora:
        _add_lora(model, config)
    if backbone and (config.lora or config.freeze_embeddings):
        model.train_only_anchor_rows()
    model.link.requires_grad_(link)
    if backbone and config.gradient_checkpointing:
        model.backbone.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        model.backbone.disable_input_require_grads()  # only reentrant checkpointing needs that hook
    if not sharded:  # DeepSpeed keeps master weights of its own
        for parameter in trainable(model).values():
            parameter.data = parameter.data.float()


def _add_lora(model: HybridModel, config: RunSettings) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    assert config.lora
    targets = list(config.lora.targets) or "all-linear"
    transposed = any(type(module).__name__ == "Conv1D" for module in model.backbone.modules())
    lora = LoraConfig(
        r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=targets, fan_in_fan_out=transposed
    )
    try:
        inject_adapter_in_model(lora, model.backbone)
    except ValueError as error:
        raise InputError(f"lora.targets: {error}") from None
    if any(
        hasattr(end, "base_layer")
        for end in (model.backbone.get_input_embeddings(), model.backbone.get_output_embeddings())
    ):
        raise InputError("lora.targets: leave out the embeddings and the LM head; their anchor rows train anyway")


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def save_trainable(model: nn.Module, folder: Path) -> None:
    """The weights as they are in training, unmerged and unrounded, which is what resuming needs."""
    save_file({name: parameter.data for name, parameter in trainable(model).items()}, folder / _TRAINABLE)


def load_trainable(model: nn.Module, folder: Path) -> None:
    saved = load_file(folder / _TRAINABLE)
    for name, parameter in trainable(model).items():
        parameter.data.copy_(saved[name])


def plain_parameters(model: HybridModel) -> dict[str, nn.Parameter]:
    """The parameters under their names in a checkpoint. A tied one appears once."""
    assert model.link is not None
    own = {name: parameter for name, parameter in model.backbone.named_parameters() if ".lora_" not in name}
    link = {LINK_PREFIX + name: parameter for name, parameter in model.link.named_parameters()}
    return {name.replace(".base_layer.", "."): parameter for name, parameter in own.items()} | link


def merged_weights(model: HybridModel, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """CPU copies of the plain model's weights, with LoRA and the anchor shifts folded in.

    Under ZeRO-3 every rank must go through all of them, as each is gathered in turn.
    """
    adapters = {id(m.base_layer.weight): m for m in model.backbone.modules() if hasattr(m, "get_delta_weight")}
    shifts = {
        id(model.embedder.table.weight): model.embedder.anchor_shift,
        id(model.head.weight): model.head.anchor_shift,
    }
    for name, parameter in plain_parameters(model).items():
        adapter, shift = adapters.get(id(parameter)), shifts.get(id(parameter))
        needed = adapter.parameters() if adapter else [parameter] if shift is None else [parameter, shift]
        with torch.no_grad(), _gathered(needed):
            value = parameter.to(torch.float32, copy=True)
            if adapter:
                value += adapter.get_delta_weight("default")
            if shift is not None:
                value[list(model.renderer.anchors)] += shift
        yield name, value.to("cpu", dtype)


def weights_to_save(model: HybridModel, dtype: torch.dtype, keep: bool = True) -> dict[str, Tensor]:
    """`keep` is false on the ranks that only help to gather."""
    return {name: value for name, value in merged_weights(model, dtype) if keep}


def weight_buckets(model: HybridModel, dtype: torch.dtype) -> Iterator[Bucket]:
    """`merged_weights` in pieces to send. They are arrays of bytes: Ray shares those without copying, and bf16 fits."""
    bucket: Bucket = {}
    for name, value in merged_weights(model, dtype):
        bucket[name] = (str(dtype).removeprefix("torch."), value.contiguous().view(torch.uint8).numpy())
        if sum(data.nbytes for _, data in bucket.values()) >= _BUCKET_BYTES:
            yield bucket
            bucket = {}
    if bucket:
        yield bucket


def unpack(bucket: Bucket) -> dict[str, Tensor]:
    return {name: torch.tensor(data).view(getattr(torch, dtype)) for name, (dtype, data) in bucket.items()}


def _gathered(parameters: Iterable[nn.Parameter]) -> AbstractContextManager[Any]:
    sharded = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    return sys.modules["deepspeed"].zero.GatheredParameters(sharded) if sharded else nullcontext()
