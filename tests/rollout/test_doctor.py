"""`hybridlink doctor MODEL`, and the table of models in the docs, which its checks make."""

import pytest
from transformers import AutoConfig

from rollout.doctor.checks import examine
from tests.support.tiny import ROOT, make_tokenizer

_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [1.0 + n for n in range(48)]}
_GEMMA4 = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
# Each starts from transformers' default config, which has the size of a released model.
MODELS = {
    "Llama": ("llama", {}),
    "Qwen3": ("qwen3", {"num_key_value_heads": 8}),
    "Qwen3-MoE": ("qwen3_moe", {}),
    "Qwen3.5": ("qwen3_5", {}),
    "Qwen3.5-MoE": ("qwen3_5_moe", {}),
    "Qwen3-Next": ("qwen3_next", {}),
    "Gemma 3": ("gemma3_text", {}),
    "Gemma 4": ("gemma4_text", _GEMMA4),
    "Gemma 4 MoE, multimodal": ("gemma4", {"text_config": _GEMMA4 | _GEMMA4_EXPERTS}),
    "gpt-oss": ("gpt_oss", {}),
    "GLM-4-MoE": ("glm4_moe", {}),
    "DeepSeek-V3": ("deepseek_v3", {}),
    "Phi with LongRoPE": ("phi3", {"rope_parameters": _LONG_ROPE, "max_position_embeddings": 131072}),
    "LFM2": ("lfm2", {"full_attn_idxs": [2, 5]}),
    "Granite 4 (Mamba 2 and attention)": (
        "granitemoehybrid",
        {"layer_types": ["linear_attention", "full_attention"] * 16},
    ),
    "Mamba 2": ("mamba2", {}),
}


def describe(folder, family, settings):
    """Write a config and a tokenizer, and no weights."""
    tokenizer, config = make_tokenizer(), AutoConfig.for_model(family, **settings)
    text = config.get_text_config()
    text.vocab_size = len(tokenizer) + 8
    text.bos_token_id, text.pad_token_id, text.eos_token_id = 0, 0, tokenizer.eos_token_id
    for offset, name in enumerate(["image_token_id", "video_token_id", "audio_token_id"], len(tokenizer) + 4):
        if hasattr(config, name):
            setattr(config, name, offset)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_model_in_the_docs_table_goes_from_sft_through_rl_to_export(tmp_path, name):
    findings = [*examine(describe(tmp_path / "model", *MODELS[name]), tmp_path)]
    assert [finding for finding in findings if not finding.passed] == [] and len(findings) == 6
    assert f"| {name} | `{MODELS[name][0]}` | {findings[0].detail} |" in (ROOT / "docs" / "models.md").read_text()


def test_doctor_names_what_it_cannot_run_and_fails(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (finding,) = examine(describe(tmp_path / "model", "gemma4_text", {}), tmp_path)
    assert not finding.passed and "hidden_size_per_layer_input" in finding.detail
    assert "1 check(s) failed" in cli("doctor", tmp_path / "model", ok=False)
