"""A run tries a save and a load before its first step."""

import pytest
import torch

from hybridlink.config.run import RunSettings
from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_model
from hybridlink.model.rehearsal import rehearse_checkpoint
from hybridlink.model.weights import make_trainable
from tests.support.architectures import make_architecture
from tests.support.tiny import files_limited_to


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5_moe_text"])
def test_it_writes_no_backbone_weights_and_draws_no_random_numbers(tmp_path, family):
    model = load_model(make_architecture(tmp_path, family, spare_rows=4000), "cpu", new_link=True)
    make_trainable(model, RunSettings(model="", output="", lora={"rank": 2}), backbone=True, link=True, sharded=False)
    before = torch.get_rng_state()
    with files_limited_to(model.head.weight.nbytes // 4):
        rehearse_checkpoint(model)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_tensor_that_would_be_lost_stops_the_run(tmp_path):
    model = load_model(make_architecture(tmp_path, "gemma4_text"), "cpu", new_link=True)
    layer = model.backbone.model.layers[1]
    layer.register_buffer("layer_scalar", layer.layer_scalar, persistent=False)
    with pytest.raises(InputError, match=r"layers\.1\.layer_scalar is not saved"):
        rehearse_checkpoint(model)
