"""Memory per device, from a model's config alone. It assumes GPUs and bf16, and is a guide, not a promise."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from hybridlink.model.checkpoint import load_description, locate
from hybridlink.model.head import CHUNK_LOGITS
from hybridlink.model.hybrid import bytes_per_position
from hybridlink.training.config import TrainingConfig
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.sharding import read_deepspeed_config


@dataclass(frozen=True)
class Estimate:
    parts: dict[str, float]  # bytes

    @property
    def gibibytes(self) -> float:
        return sum(self.parts.values()) / 2**30

    def __str__(self) -> str:
        lines = [f"  {name:<34}{size / 2**30:7.1f} GiB" for name, size in self.parts.items() if size]
        return "\n".join([f"Estimated memory per device: {self.gibibytes:.1f} GiB", *lines])


def training_memory(config: TrainingConfig, ranks: int, positions: int, sharded: bool = False) -> Estimate:
    """`positions` is the most that a rank holds activations for at once."""
    model = _skeleton(config.model)
    total = model.num_parameters()
    learning = total
    if config.lora:
        layers = [(name, weight) for name, weight in model.base_model.named_parameters() if weight.dim() == 2]
        table = model.get_input_embeddings().weight
        learning = config.lora.rank * sum(sum(weight.shape) for _, weight in layers if weight is not table)
    elif config.freeze_embeddings:
        learning -= sum(w.numel() for w in {model.get_input_embeddings().weight, model.get_output_embeddings().weight})

    if config.deepspeed or sharded:
        zero = read_deepspeed_config(config.deepspeed).get("zero_optimization", {})
        stage = zero.get("stage", 0)
        kept = {
            part: zero.get(f"offload_{part}", {}).get("device", "none") == "none" for part in ("param", "optimizer")
        }
        parts = {
            "weights": 2 * total * kept["param"] / (ranks if stage == 3 else 1),
            "gradients": 4 * learning * kept["optimizer"] / (ranks if stage >= 2 else 1),
            "optimizer": 12 * learning * kept["optimizer"] / (ranks if stage >= 1 else 1),
        }
    else:
        parts = {"weights": 2 * total + 4 * learning, "gradients": 4 * learning, "optimizer": 8 * learning}

    shape = model.config.get_text_config()
    width, depth = shape.hidden_size, shape.num_hidden_layers
    # Values that a layer keeps for each position: norms, attention and residuals, then the gated MLP.
    layer = 2 * (12 * width + 4 * (getattr(shape, "intermediate_size", None) or 4 * width))
    per_position = 2 * width * depth + 2 * layer if config.gradient_checkpointing else layer * depth
    return Estimate(parts | {"activations": positions * per_position, "LM head": 4 * 4 * CHUNK_LOGITS})


def rl_memory(config: RLConfig, learners: int) -> Estimate:
    """Of a learner's device, during the update or, where workers share it, during rollouts: whichever is more."""
    model = _skeleton(config.model)
    weights = 2 * model.num_parameters()
    positions = max(config.micro_batch_tokens, config.rules.max_context or 0)
    update = training_memory(config, learners, positions, sharded=learners > 1).parts
    update |= {"reference model": weights * bool(config.kl)}
    if not config.rollout.colocate:
        return Estimate(update)
    rollout = {name: size for name, size in update.items() if name not in ("activations", "LM head")}
    cache = (config.rollout.engine.cache_tokens or positions) * bytes_per_position(model.config, torch.bfloat16)
    if config.rollout.backend != "vllm_native":
        rollout |= {"rollout worker": weights, "its cache, at the least": cache}
    if config.rollout.backend != "hf":
        rollout["vLLM's share of an 80 GB GPU"] = config.rollout.vllm.gpu_memory_utilization * 80e9
    return max(Estimate(update), Estimate(rollout), key=lambda estimate: estimate.gibibytes)


def _skeleton(name: str) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(load_description(locate(name, weights=False))[0])
