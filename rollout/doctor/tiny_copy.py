"""This module builds a tiny random model with the architecture, tokenizer and chat template of a large one."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_description

_HIDDEN, _HEADS, _HEAD_DIM = 32, 4, 8
_SHORT_CONTEXT = 48  # The checks' longer sequences cross LongRoPE's limit.
_MOST_PARAMETERS = 100_000_000
# Each value is the largest that these keys of a config may keep. Architectures name the same size differently.
_CAPS = {
    key: cap
    for cap, keys in [
        (_HIDDEN, "hidden_size n_embd d_model block_dim conv_dim out_hidden_size output_proj_dims"),
        (_HEADS, "num_attention_heads n_head n_heads linear_num_value_heads"),
        (_HEAD_DIM, "head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank rotary_dim"),
        (_HEAD_DIM, "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim query_pre_attn_scalar"),
        (2 * _HIDDEN // _HEAD_DIM, "mamba_n_heads mamba_num_heads num_heads"),
        (2 * _HIDDEN, "intermediate_size n_inner ffn_dim block_ff_dim shared_intermediate_size mamba_d_ssm"),
        (16, "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
        (16, "chunk_size mamba_chunk_size block_multiple_of"),
        (8, "state_size mamba_d_state ssm_state_size"),
        (12, "sliding_window attention_chunk_size"),
        (4, "num_experts num_local_experts n_routed_experts"),
        (2, "num_experts_per_tok experts_per_token top_k_experts linear_num_key_heads"),
        (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers depth"),
    ]
    for key in keys.split()
}
_DEPTHS = ("num_hidden_layers", "n_layer", "num_layers")
_DERIVED = ("quantization_config", "dtype", "torch_dtype", "auto_map", "qk_head_dim", "full_attn_idxs")


def write_tiny_copy(source: Path, folder: Path) -> None:
    """`source` needs only a config and a tokenizer."""
    config, tokenizer = load_description(source)
    tiny = type(config).from_dict(_shrink(config.to_dict()))
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(tiny).num_parameters()
    if size > _MOST_PARAMETERS:
        raise InputError(f"{config.model_type} has sizes that are not known here: its copy keeps {size:,} parameters")
    torch.manual_seed(0)
    backbone = AutoModelForCausalLM.from_config(tiny)
    stored = backbone.state_dict()
    for name, buffer in backbone.named_buffers():
        if name in stored and buffer.is_floating_point() and buffer.isfinite().all():
            buffer.uniform_(0.5, 1.5)  # A buffer that is lost and set to its default then shows.
    backbone.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _shrink(values: dict[str, Any]) -> dict[str, Any]:
    """Shrink a config and those inside it, such as a vision tower's. One layer of each kind stays."""
    tiny = {key: value for key, value in values.items() if key not in _DERIVED}
    tiny |= {key: _shrink(value) for key, value in tiny.items() if isinstance(value, dict) and "model_type" in value}
    tiny |= {key: min(tiny[key], cap) for key, cap in _CAPS.items() if isinstance(tiny.get(key), int)}
    if "initializer_range" in tiny:
        tiny["initializer_range"] = 0.12  # Smaller weights would give every prompt nearly the same logits.
    if heads := values.get("num_key_value_heads"):
        grouped = heads < values.get("num_attention_heads", heads)
        tiny["num_key_value_heads"] = min(heads, _HEADS // 2 if grouped else _HEADS)

    kinds = values.get("layer_types") or values.get("layers_block_type")
    depth = len(kinds) if kinds else next((values[key] for key in _DEPTHS if key in values), 0)
    layers = sorted({*map((kinds or []).index, kinds or [])})
    layers = layers if len(layers) > 1 else sorted({0, depth - 1})
    for key, value in values.items():
        if key in _DEPTHS:
            tiny[key] = len(layers)
        elif key in tiny and isinstance(value, list) and len(value) == depth and "layer" in key:
            tiny[key] = [value[layer] for layer in layers]
    if values.get("attn_layer_indices"):
        tiny["attn_layer_indices"] = [1]
    if per_layer := {int(layer): own for layer, own in (values.get("per_layer_config") or {}).items()}:
        wider = {"head_dim": 2 * _HEAD_DIM, "num_key_value_heads": 1}
        tiny["per_layer_config"] = {
            index: {key: wider.get(key, value) for key, value in per_layer[layer].items()}
            for index, layer in enumerate(layers)
            if layer in per_layer
        }

    if (rope := values.get("rope_parameters") or {}).get("rope_type") == "longrope":
        count = int(_HEAD_DIM * rope.get("partial_rotary_factor", 1)) // 2
        factors = {key: rope[key][:: len(rope[key]) // count][:count] for key in ("short_factor", "long_factor")}
        tiny["rope_parameters"] = rope | factors | {"original_max_position_embeddings": _SHORT_CONTEXT}
        tiny["original_max_position_embeddings"] = _SHORT_CONTEXT
    return tiny
