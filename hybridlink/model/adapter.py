"""`export --adapter` recovers a PEFT adapter from a checkpoint that holds its LoRA merged.

Each merge adds a matrix of the LoRA's rank to a weight. So the difference between a checkpoint and its base model has
at most the sum of those ranks, however many stages and runs lie between them, and an SVD splits it into two factors.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hybridlink.config.run import Lora
from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_description, load_model, locate, read_agent_config
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.weights import lora_config, lora_layers
from hybridlink.utils.files import writing_tensors
from hybridlink.utils.published import public_settings

_ROUNDING = 2**-8  # Saving in bf16 changes a weight by at most this share.


@torch.no_grad()
def write_adapter(model: HybridModel, base_name: str | None, folder: Path) -> str:
    """Write the adapter that turns the base model into `model`'s backbone. Return the base model's public name."""
    from peft import get_peft_model

    assert model.agent_config is not None
    runs = model.agent_config.recipe
    if base_name and (earlier := read_agent_config(locate(base_name, weights=False))):
        runs = runs[len(earlier.recipe) :]
    lora = _summed_lora(runs)
    if not base_name and runs[0].get("local_model"):
        raise InputError(f"--adapter: training started from the local folder {runs[0]['model']}; give it as --base")
    base_name = base_name or str(runs[0]["model"])
    base_folder, table = locate(base_name), model.embedder.table.weight
    base = load_model(base_folder, "cpu", table.dtype).backbone
    base.resize_token_embeddings(len(table), mean_resizing=False)
    if model.tied != (base.get_output_embeddings().weight is base.get_input_embeddings().weight):
        raise InputError(
            f"--adapter: only one of {base_name} and the export ties its embeddings, as an export unties them if its "
            "system prompt names an anchor; use --text-only"
        )
    weights, tuned = dict(base.named_parameters()), dict(model.backbone.named_parameters())
    if {name: value.shape for name, value in weights.items()} != {name: value.shape for name, value in tuned.items()}:
        raise InputError(f"--adapter: {base_name} has another architecture than this checkpoint")

    stored_rows = load_description(base_folder)[0].get_text_config().vocab_size
    rows = sorted({*model.renderer.anchors, *range(stored_rows, len(table))})
    tables = [name for name, weight in tuned.items() if weight is table or weight is model.head.weight]
    for name in tables:  # PEFT starts its trainable tokens from the rows that it finds.
        weights[name][rows] = tuned[name][rows]
    tokens = {name.removesuffix(".weight"): rows for name in tables}
    config = lora_config(base, lora, task_type="CAUSAL_LM", trainable_token_indices=tokens)
    adapted, tolerance = get_peft_model(base, config), _ROUNDING * math.sqrt(1 + sum(map(_merges, runs)))
    layers = lora_layers(base)
    for name, weight in weights.items():
        change = tuned[name].float() - weight
        if layer := layers.get(id(weight)):
            _factorise(layer, change)
            change -= layer.get_delta_weight("default")
        if change.norm() > tolerance * weight.float().norm():
            raise InputError(f"--adapter: {name} differs from {base_name} by more than LoRA; is that the base model?")
    public_name: str = public_settings({"model": base_name})["model"]
    adapted.peft_config["default"].base_model_name_or_path = public_name
    with writing_tensors(folder):
        adapted.save_pretrained(str(folder), save_embedding_layers=False)
    return public_name


def _summed_lora(runs: Sequence[dict[str, Any]]) -> Lora:
    """Return the settings of one adapter that can hold all those which these training runs merged."""
    if not (runs := [run for run in runs if _merges(run)]):
        raise InputError("--adapter: this checkpoint records no run that changed the base model's weights")
    for run in runs:
        if not run.get("lora"):
            raise InputError(
                f"--adapter: the {run['stage']} run from {run['model']} tuned all weights, without `lora`, so no "
                "adapter can hold them; use --text-only"
            )
    rank = sum(run["lora"]["rank"] * _merges(run) for run in runs)
    targets = [run["lora"]["targets"] for run in runs]  # An empty list stands for every linear layer.
    return Lora(rank=rank, alpha=rank, targets=tuple(sorted(set().union(*targets))) if all(targets) else ())


def _merges(run: dict[str, Any]) -> int:
    """Count the stages of a recorded run that trained the backbone. Each ended with a merge."""
    if run["stage"] != "sft":
        return 1
    lookahead, text_only = run.get("link") == "lookahead", run.get("text_only")
    dense = run.get("tokens_per_thought", 1) > 1 or run.get("pause_tokens")
    frozen = {"hybridlink_activation": lookahead or text_only or not dense, "self_conditioned": lookahead and text_only}
    return sum(stage["epochs"] > 0 and not frozen.get(name) for name, stage in run["stages"].items())


def _factorise(layer: Any, change: Tensor) -> None:
    """Set a LoRA layer to the best fit of `change`, which is shaped as its weight: a matrix, or stacked experts."""
    transposed = getattr(layer.get_base_layer(), "is_transposed", False) if change.ndim == 3 else layer.fan_in_fan_out
    change = (change.mT if transposed else change).view(-1, layer.out_features, layer.in_features)
    rank = layer.r["default"]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        left, values, right = torch.svd_lowrank(change, q=min(2 * rank, *change.shape[1:]), niter=4)
    scale = (values / layer.scaling["default"]).sqrt()[:, None]
    # The factors are [experts, out, rank] and [experts, in, rank]. Padding fills up a narrow layer's, or cuts them.
    left, right = (torch.nn.functional.pad(part * scale, (0, rank - scale.size(2))) for part in (left, right))
    layer.lora_A["default"].weight.copy_(right.mT.flatten(0, 1))
    layer.lora_B["default"].weight.copy_(left.permute(1, 2, 0).flatten(1))
