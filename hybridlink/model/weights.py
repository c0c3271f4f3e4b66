"""These functions choose the weights that train, and turn them back into the state of a plain model."""

import copy
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.core_model_loading import revert_weight_conversion

from hybridlink.config.run import Lora, RunSettings
from hybridlink.errors import InputError
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.quantised import check_quantisable, named_weights, quantise_adapted_layers

LINK_PREFIX = "hybridlink."
_TRAINABLE = "trainable.safetensors"
_BUCKET_BYTES = 512 << 20

Shapes = dict[str, tuple[int, ...]]


def make_trainable(model: HybridModel, config: RunSettings, *, backbone: bool, link: bool, sharded: bool) -> None:
    """Choose the weights that train. They are kept in fp32, whatever the precision of the rest."""
    assert model.link is not None
    model.requires_grad_(backbone)
    if backbone and config.lora:
        _add_lora(model, config)
    if backbone and (config.lora or config.freeze_embeddings):
        model.train_only_anchor_rows()
    model.link.requires_grad_(link)
    if backbone and config.gradient_checkpointing:
        model.backbone.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        model.backbone.disable_input_require_grads()  # Only reentrant checkpointing needs that hook.
    if not sharded:  # DeepSpeed keeps master weights of its own.
        for parameter in trainable(model).values():
            parameter.data = parameter.data.float()


def lora_config(backbone: Any, lora: Lora, **options: Any) -> Any:
    """Return PEFT's config for these settings on this architecture."""
    from peft import LoraConfig

    # Mamba's fused kernel reads the output projection's weight directly, so it would skip an adapter there.
    fused = [f"{name}.out_proj" for name, module in backbone.named_modules() if hasattr(module, "D")]
    return LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(lora.targets) or "all-linear",
        exclude_modules=fused if fused and not lora.targets else None,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in backbone.modules()),
        **options,
    )


def lora_layers(backbone: Any) -> dict[int, Any]:
    """Return PEFT's layers by the `id` of the weight that each adapts."""
    return {
        # PEFT adapts stacked experts and routers as bare parameters, and other layers through their `weight`.
        id(getattr(module.get_base_layer(), getattr(module, "parameter_name", "weight"))): module
        for module in backbone.modules()
        if hasattr(module, "get_delta_weight")
    }


def _add_lora(model: HybridModel, config: RunSettings) -> None:
    from peft import inject_adapter_in_model

    assert config.lora
    check_quantisable(config)
    try:
        inject_adapter_in_model(lora_config(model.backbone, config.lora), model.backbone)
    except ValueError as error:
        raise InputError(f"lora.targets: {error}") from None
    if any(
        hasattr(end, "base_layer")
        for end in (model.backbone.get_input_embeddings(), model.backbone.get_output_embeddings())
    ):
        raise InputError("lora.targets: leave out the embeddings and the LM head; their anchor rows train anyway")
    if config.lora.quantize:
        quantise_adapted_layers(model.backbone)


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def save_trainable(model: nn.Module, folder: Path) -> None:
    """Save the weights as they are in training, unmerged and unrounded, which is what resuming needs."""
    save_file({name: parameter.data for name, parameter in trainable(model).items()}, folder / _TRAINABLE)


def load_trainable(model: nn.Module, folder: Path) -> None:
    saved = load_file(folder / _TRAINABLE)
    for name, parameter in trainable(model).items():
        parameter.data.copy_(saved[name])


def plain_parameters(model: HybridModel) -> dict[str, Tensor]:
    """Return the parameters and stored buffers, named as in a model without adapters. A tied one appears once."""
    assert model.link is not None
    own = {name.replace(".base_layer", ""): tensor for name, tensor in _state(model.backbone) if ".lora_" not in name}
    return own | {LINK_PREFIX + name: tensor for name, tensor in _state(model.link)}


def _state(module: nn.Module) -> list[tuple[str, Tensor]]:
    stored = module.state_dict(keep_vars=True)
    return [*named_weights(module), *((name, buffer) for name, buffer in module.named_buffers() if name in stored)]


@dataclass(frozen=True)
class Bucket:
    """A bucket holds some weights end to end in one tensor, so that one copy or one collective moves them all."""

    shapes: Shapes
    data: Tensor

    def tensors(self) -> dict[str, Tensor]:
        """Return each weight as a view of `data`."""
        parts = self.data.split([math.prod(shape) for shape in self.shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}


def weight_buckets(
    model: HybridModel, dtype: torch.dtype, keep: bool = True, size: int = _BUCKET_BYTES
) -> Iterator[Bucket]:
    """Yield the plain model's state on its device, with LoRA and the anchor shifts merged, about `size` bytes a time.

    Weights are cast to `dtype`, while buffers and what the architecture keeps in fp32 stay exact. Under ZeRO-3 every
    rank must go through all buckets, as each is one all-gather. `keep` is false on the ranks that only help to gather,
    whose buckets are empty.
    """
    adapters = lora_layers(model.backbone)
    shifts = {
        id(model.embedder.table.weight): model.embedder.anchor_shift,
        id(model.head.weight): model.head.anchor_shift,
    }
    anchors = list(model.renderer.anchors)

    @torch.no_grad()
    def pack(parameters: dict[str, Tensor], dtype: torch.dtype) -> Bucket:
        needed = [*parameters.values()]
        for key in map(id, parameters.values()):
            needed += adapters[key].parameters() if key in adapters else ()
            needed += [shift] if (shift := shifts.get(key)) is not None else ()
        shapes = {name: _shape(parameter) for name, parameter in parameters.items() if keep}
        bucket = Bucket(shapes, torch.empty(sum(map(math.prod, shapes.values())), dtype=dtype, device=model.device))
        with gathered(needed):
            for name, target in bucket.tensors().items():
                parameter = parameters[name]
                adapter, shift = adapters.get(id(parameter)), shifts.get(id(parameter))
                # Sums are made in fp32, so that they are rounded once.
                weight = parameter.to(target.device)  # QLoRA keeps the exact weights on the host.
                target.copy_(weight.float() + adapter.get_delta_weight("default") if adapter else weight)
                if shift is not None:
                    target[anchors] = (parameter[anchors].float() + shift).to(dtype)
        return bucket

    in_fp32 = tuple(model.backbone._keep_in_fp32_modules_strict or ())
    by_dtype: dict[torch.dtype, dict[str, Tensor]] = {dtype: {}}
    for name, tensor in plain_parameters(model).items():
        wanted = torch.float32 if any(part in name for part in in_fp32) else dtype
        by_dtype.setdefault(wanted if isinstance(tensor, nn.Parameter) else tensor.dtype, {})[name] = tensor
    return (pack(batch, kind) for kind, state in by_dtype.items() for batch in _batches(state, size // kind.itemsize))


def _batches(parameters: dict[str, Tensor], elements: int) -> Iterator[dict[str, Tensor]]:
    """The weights of one block, such as an attention's, stay together: a checkpoint may store them fused."""
    batch: dict[str, Tensor] = {}
    for _, block in itertools.groupby(parameters, key=lambda name: name.rsplit(".", 2)[0]):
        batch |= {name: parameters[name] for name in block}
        if sum(math.prod(_shape(parameter)) for parameter in batch.values()) >= elements:
            yield batch
            batch = {}
    if batch:
        yield batch


def merged_weights(model: HybridModel, dtype: torch.dtype, keep: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Yield the contents of `weight_buckets` one weight at a time."""
    return (item for bucket in weight_buckets(model, dtype, keep) for item in bucket.tensors().items())


def weights_to_save(model: HybridModel, dtype: torch.dtype, keep: bool = True) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in merged_weights(model, dtype, keep)}


def checkpoint_layout(config: Any) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
    """Return the conversion from the weights as transformers holds them to those that files store and vLLM loads.

    For example, a Mixtral's experts are stacked in memory and separate on disk. A loaded model only knows the
    conversions that its own file needed, so an empty model is asked.
    """
    with torch.device("meta"):
        empty = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](copy.deepcopy(config))
    return functools.partial(revert_weight_conversion, empty)


def _shape(parameter: Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 leaves an empty tensor in its place.


def gathered(parameters: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """Under ZeRO-3, gather these parameters outside a forward pass. Every rank must enter it."""
    sharded = [*{parameter.ds_id: parameter for parameter in parameters if hasattr(parameter, "ds_id")}.values()]
    return sys.modules["deepspeed"].zero.GatheredParameters(sharded) if sharded else nullcontext()
