"""This module estimates the bytes that a training process holds on a GPU in bf16, from a model's config alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from hybridlink.config.run import RunSettings
from hybridlink.model.backbone import attention_shapes
from hybridlink.model.checkpoint import load_description, locate
from hybridlink.model.head import GPU_CHUNK_LOGITS
from hybridlink.training.sharding import offloads, zero_stage

GIB = 2**30
Parts = dict[str, float]  # Each part of the memory has its size in bytes.


def skeleton(name: str) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(load_description(locate(name, weights=False))[0])


def saved_per_position(backbone: Any, config: RunSettings, mixed: bool) -> float:
    """Return the bytes that autograd keeps for one position in a layer of RMSNorms, flash attention and a gated MLP.

    `mixed` means fp32 weights under autocast, where the residual stream is fp32 and each linear layer casts its input.
    """
    shape = backbone.config.get_text_config()
    width = shape.hidden_size
    sizes = [(heads * size, kv_heads * size) for heads, kv_heads, size in attention_shapes(shape)]
    query, key = max(sizes, default=(width, width))
    mlp = getattr(shape, "moe_intermediate_size", None) or getattr(shape, "intermediate_size", None) or 4 * width
    mlp *= getattr(shape, "num_experts_per_tok", None) or 1
    qk_norms = (query + key) * any(name.endswith("q_norm") for name, _ in backbone.named_modules())

    # Autograd keeps each norm's input in fp32, attention's inputs and output, and the MLP's three wide tensors.
    saved = 4 * (2 * width + qk_norms) + 4 * (query + key) + 6 * mlp
    if config.lora:  # Frozen weights need no inputs, but each adapter keeps its input and its narrow output.
        return saved + 2 * sum(inputs + config.lora.rank for inputs, _ in _adapted(backbone, config)) / _depth(backbone)
    # Weights that train also need their inputs, in the norms and in the linear layers.
    return saved + (18 if mixed else 8) * width + 2 * qk_norms + 2 * mlp


def _depth(backbone: Any) -> int:
    return backbone.config.get_text_config().num_hidden_layers


def _adapted(backbone: Any, config: RunSettings) -> list[tuple[int, int]]:
    """Return the input and output sizes of the layers that get a LoRA adapter."""
    assert config.lora
    return [
        (module.weight.size(1), module.weight.size(0))
        for name, module in backbone.base_model.named_modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        if name.endswith(config.lora.targets or "")
    ]


@dataclass(frozen=True)
class Rank:
    """A rank is one of `ranks` processes that train `backbone`, which is on the meta device."""

    backbone: Any
    config: RunSettings
    ranks: int
    deepspeed: dict[str, Any] | None

    @classmethod
    def of(cls, config: RunSettings, ranks: int, deepspeed: dict[str, Any] | None) -> "Rank":
        return cls(skeleton(config.model), config, ranks, deepspeed)

    @property
    def parameters(self) -> int:
        return self.backbone.num_parameters()

    @property
    def trained(self) -> int:
        if lora := self.config.lora:
            return lora.rank * sum(map(sum, _adapted(self.backbone, self.config)))
        tables = {self.backbone.get_input_embeddings().weight, self.backbone.get_output_embeddings().weight}
        return self.parameters - self.config.freeze_embeddings * sum(table.numel() for table in tables)

    def state(self) -> Parts:
        """Return what stays on the GPU between updates."""
        if self.deepspeed is None:
            return {
                "weights": 2 * self.parameters - self._saved_by_nf4 + 2 * self.trained,
                "optimizer": 8 * self.trained,
            }
        return {
            "weights": 2 * self._share(self.parameters, stage=3) * (not self.offloads("param")),
            "optimizer": 12 * self._optimized_here,  # It holds fp32 weights and Adam's two moments.
            "gradients": 2 * self._optimized_here * (self._stage == 3),
        }

    def backward(self, positions: int, passes: int = 1, scored: int | None = None) -> Parts:
        """Return the memory as the backward pass starts, with `passes` through the backbone in the graph at once.

        The LM head runs at `scored` of the `positions`, by default at all of them.
        """
        shape, config = self.backbone.config.get_text_config(), self.config
        mixed = self.deepspeed is None and not config.lora
        layer, depth = saved_per_position(self.backbone, config, mixed), _depth(self.backbone)
        stream = (4 if mixed else 2) * shape.hidden_size
        kept = (passes * depth - 1) * (stream if config.gradient_checkpointing else layer)
        # The layer that the backward pass is in is whole, and has the gradients that flow through it besides.
        activations = positions * (kept + layer * (3 / 2 if config.lora else 7 / 6))

        vocabulary, width = self.backbone.get_output_embeddings().weight.shape
        table = vocabulary * width
        # A chunk holds its log-probs and two gradients in fp32, and its products and their gradient in bf16.
        head = 16 * min(GPU_CHUNK_LOGITS, (scored or positions) * vocabulary)
        head += 2 * table * (not (config.lora or config.freeze_embeddings))
        parts = self.state() | {"activations": activations, "LM head": head}
        if self.deepspeed is None:  # DDP keeps a second copy of the gradients in its buckets.
            return parts | {
                "gradients": 4 * self.trained * min(self.ranks, 2),
                "weights cast to bf16": 2 * self.trained,
            }
        gathered = min(self._size("stage3_max_live_parameters", 1e9) + table, self.parameters) * (self._stage == 3)
        # ZeRO-2 holds this micro-batch's gradients beside the sum of the earlier ones.
        copies = 1 if self._stage < 2 else 0 if self.offloads("optimizer") else 2 if self._stage == 2 else 1
        return parts | {
            "gradients": 2 * copies * self._share(self.trained, stage=2),
            "ZeRO's buffers": 2 * (gathered + 2 * min(self._size("reduce_bucket_size", 5e8), self.trained)),
        }

    def step(self) -> Parts:
        """Return the memory in the optimizer's step, where DeepSpeed copies, flattens and widens the gradients."""
        if self.deepspeed is None:
            return self.state() | {"gradients": 4 * self.trained * min(self.ranks, 2)}
        mine = self._optimized_here
        if self._stage == 3:  # ZeRO-3 steps one sub-group at a time.
            return self.state() | {"gradients": 2 * mine + 6 * min(mine, self._size("sub_group_size", 1e9))}
        return self.state() | {"gradients": 2 * self._share(self.trained, stage=2) * bool(mine) + 8 * mine}

    def offloaded(self) -> float:
        """Return the host's bytes: fp32 weights, gradients and moments, a bf16 buffer, and any offloaded weights."""
        optimizer = 18 * self._share(self.trained, stage=1) * self.offloads("optimizer")
        return optimizer + 2 * self._share(self.parameters, stage=3) * self.offloads("param")

    def checkpoint(self) -> float:
        """Return a checkpoint's bytes: the model, fp32 weights and moments, and below ZeRO-3 DeepSpeed's bf16 copy."""
        return 2 * self.parameters + (14 if self.deepspeed is not None and self._stage < 3 else 12) * self.trained

    def offloads(self, what: str) -> bool:
        return offloads(self.deepspeed, what)

    def _size(self, key: str, default: float) -> float:
        return (self.deepspeed or {}).get("zero_optimization", {}).get(key, default)

    @property
    def _saved_by_nf4(self) -> float:
        """NF4 and its scales take 0.52 bytes for a weight, in place of 2."""
        if not (self.config.lora and self.config.lora.quantize):
            return 0
        return 1.48 * sum(inputs * outputs for inputs, outputs in _adapted(self.backbone, self.config))

    @property
    def _stage(self) -> int:
        return zero_stage(self.deepspeed)

    @property
    def _optimized_here(self) -> float:
        return self._share(self.trained, stage=1) * (not self.offloads("optimizer"))

    def _share(self, count: int, stage: int) -> float:
        """Return this rank's part of what ZeRO shards from `stage` on."""
        return count / self.ranks if self._stage >= stage else count
