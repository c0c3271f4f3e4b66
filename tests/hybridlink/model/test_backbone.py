"""Packed rows agree with plain transformers, also on the architectures that need special care."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from hybridlink.errors import InputError
from hybridlink.model.backbone import bytes_per_position
from hybridlink.model.checkpoint import load_model, load_renderer
from hybridlink.model.recurrent import MixerBatches
from tests.support.architectures import ARCHITECTURES, SHORT_CONTEXT, make_architecture
from tests.support.tiny import make_base, save


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "mamba2", "gemma4_text"])
def test_a_packed_sequence_has_the_states_and_gradients_that_it_has_alone(tmp_path, family):
    model = load_model(make_architecture(tmp_path, family), "cpu")
    model.backbone.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    stock, lengths = AutoModelForCausalLM.from_pretrained(tmp_path), [20, 1, 17, 5]
    inputs = torch.randn(sum(lengths), 32, requires_grad=True)
    ours = model.train().hidden(inputs, lengths)
    alone = torch.cat([stock.base_model(inputs_embeds=row[None]).last_hidden_state[0] for row in inputs.split(lengths)])
    weights = torch.randn_like(ours)
    gradients = [torch.autograd.grad((states * weights).sum(), inputs)[0] for states in (ours, alone)]
    assert model.packs
    torch.testing.assert_close([ours, gradients[0]], [alone, gradients[1]], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("single", "shapes"), [(False, [(1, 100), (3, 6)]), (True, [(4, 100)])])
def test_a_long_sequence_pads_short_ones_only_where_ranks_must_make_the_same_calls(single, shapes):
    seen, hidden = [], torch.randn(1, 115, 2)

    def mixer(batch, _):
        seen.append(batch.shape[:2])
        return batch

    assert torch.equal(MixerBatches.of_whole([5, 100, 6, 4], hidden.device, single).run(mixer, hidden), hidden)
    assert seen == shapes


@torch.no_grad()
def test_under_long_rope_each_position_has_the_state_that_generation_gave_it(tmp_path):
    model = load_model(make_architecture(tmp_path, "phi3"), "cpu")
    stock, lengths = AutoModelForCausalLM.from_pretrained(tmp_path), [9, SHORT_CONTEXT + 3, SHORT_CONTEXT]
    inputs = torch.randn(sum(lengths), 32) / 8
    for row, ours in zip(inputs.split(lengths), model.hidden(inputs, lengths).split(lengths), strict=True):
        for end in {min(len(row), end) for end in (5, SHORT_CONTEXT, SHORT_CONTEXT + 1, len(row))}:
            expected = stock.base_model(inputs_embeds=row[None, :end]).last_hidden_state[0, -1]
            torch.testing.assert_close(ours[end - 1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "values"), [("llama", 64), ("qwen3_5_text", 32), ("gemma4_text", 32 + 32)])
def test_the_kv_cache_is_sized_by_each_layers_own_heads(family, values):
    assert bytes_per_position(AutoConfig.for_model(family, **ARCHITECTURES[family]), torch.bfloat16) == 2 * values


def test_per_layer_token_inputs_are_refused_before_any_data_is_read(tmp_path):
    settings = ARCHITECTURES["gemma4_text"] | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 400}
    with pytest.raises(InputError, match="hidden_size_per_layer_input"):
        load_renderer(make_base(tmp_path, "gemma4_text", **settings))


def test_a_recurrent_state_that_cannot_be_batched_is_refused(tmp_path):
    make_base(tmp_path, "rwkv", hidden_size=16, num_hidden_layers=2)
    with pytest.raises(InputError, match=r"RwkvForCausalLM .* recurrent state"):
        load_model(tmp_path, "cpu")


def test_a_multimodal_qwen3_5_is_trained_and_saved_as_its_text_model(tmp_path):
    text = AutoConfig.from_pretrained(make_architecture(tmp_path / "base", "qwen3_5_text"))
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.save_pretrained(tmp_path / "base")
    model, ids = load_model(save(load_model(tmp_path / "base", new_link=True), tmp_path / "saved")), torch.arange(5, 15)
    ours = model.head.logits(model.hidden(model.embed(ids), [10]))[:, : text.vocab_size]
    torch.testing.assert_close(ours, whole(input_ids=ids[None]).logits[0], atol=1e-4, rtol=0)
