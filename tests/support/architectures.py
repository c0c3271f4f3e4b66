"""Tiny models of today's architectures, each with the features that set it apart."""

import torch
from transformers import AutoModelForCausalLM

from tests.support.tiny import FAMILIES, make_base

SHORT_CONTEXT = 48  # LongRoPE switches its frequencies beyond this length.
_BASE = FAMILIES["llama"]
_SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": SHORT_CONTEXT}
_LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 16.0, 32.0], "factor": 512 / SHORT_CONTEXT}
_LATENT_ATTENTION = dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"], 8)
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}

ARCHITECTURES = {
    "llama": _BASE,
    "qwen3": _BASE,
    "qwen3_moe": _BASE | _EXPERTS,
    "qwen3_5_text": _BASE | _DELTA_NET,
    "qwen3_5_moe_text": _BASE | _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_next": _BASE | _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "gemma3_text": _BASE | _SLIDING,
    "gemma4_text": _BASE
    | _SLIDING
    | {"hidden_size_per_layer_input": 0, "global_head_dim": 16}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": _BASE | _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "glm4_moe": _BASE | _ROUTED,
    "deepseek_v3": _BASE | _ROUTED | _LATENT_ATTENTION | {"v_head_dim": 8, "num_key_value_heads": 4},
    "phi3": _BASE | {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": SHORT_CONTEXT},
    "lfm2": _BASE | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "granitemoehybrid": _BASE | _MAMBA | {"layer_types": ["linear_attention", "full_attention"]}
    | {"num_local_experts": 0, "shared_intermediate_size": 64},
    "mamba2": {"hidden_size": 32, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 8}
    | {"state_size": 8, "n_groups": 1, "chunk_size": 16},
}  # fmt: skip


def make_architecture(folder, family, **overrides):
    """Save a random model whose stored buffers, such as a router's bias, differ from their defaults."""
    make_base(folder, family, **{"tied": False} | ARCHITECTURES[family] | overrides)
    backbone = AutoModelForCausalLM.from_pretrained(folder)
    stored = backbone.state_dict()
    with torch.no_grad():
        for name, buffer in backbone.named_buffers():
            if name in stored:
                buffer.uniform_(0.5, 1.5)
        for name, parameter in backbone.named_parameters():
            if name.endswith("A_log"):  # A slow decay lets a state that leaks or is lost show in the logits.
                parameter.fill_(-3)
    backbone.save_pretrained(folder)
    return folder
