"""`hybridlink export`: folders that plain transformers loads, and pushes by the real client."""

import json

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

from hybridlink.model.checkpoint import load_model
from hybridlink.model.weights import make_trainable, trainable
from hybridlink.training.config import TrainingConfig
from tests.support.mock_hub import Repository, mock_hub
from tests.support.tiny import EIGHT, gold, hybridlink, make_model, save


def logits(model):
    """Of an episode whose spans hold the link's own outputs."""
    layout = model.lay_out([gold(model, EIGHT[0])])
    with torch.no_grad():
        states = model.hidden(model.embed(layout.ids), layout.lengths)
        return model.head.logits(torch.cat([states, model.hidden(model.think(states), layout.lengths)]))


@pytest.mark.parametrize("family", ["llama", "gemma", "gpt2"])
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_a_merged_lora_export_equals_the_trained_model_in_plain_transformers(cli, tmp_path, family, tied):
    model = make_model(tmp_path / "base", family=family, tied=tied)
    before = logits(model)
    config = TrainingConfig(model="", output=tmp_path, lora={"rank": 2})
    make_trainable(model, config, backbone=True, link=True, sharded=False)
    ids = model.lay_out([gold(model, EIGHT[0])]).ids
    optimizer = torch.optim.Adam(trainable(model).values(), 2e-2)
    for _ in range(40):
        optimizer.zero_grad()
        states = model.hidden(model.embed(ids), [len(ids)])
        (-model.head(states[:-1], ids[1:], torch.zeros_like(ids[1:])).mean()).backward()
        optimizer.step()
    expected = logits(model)
    assert (expected - before).abs().max() > 1

    out = tmp_path / "export"
    cli("export", "--model", save(model, tmp_path / "trained"), "--out", out, "--max-shard-size", "40KB")
    assert len([*out.glob("model-*.safetensors")]) > 1
    torch.testing.assert_close(logits(load_model(out)), expected, atol=1e-3, rtol=0)
    plain, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()) and not any("lora" in name for name in plain.state_dict())
    same_table = torch.equal(plain.get_input_embeddings().weight, plain.get_output_embeddings().weight)
    assert plain.config.tie_word_embeddings == same_table == tied
    theirs = plain(ids[None]).logits[0, :, : model.renderer.size]
    torch.testing.assert_close(theirs, expected[: len(ids)], atol=1e-3, rtol=0)
    latent = AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("<latent>")
    assert latent == model.renderer.latent and latent in theirs.argmax(-1)


def test_the_card_has_the_recipe_the_limits_and_only_these_weights_results(cli, trained, eight, tmp_path):
    other = trained.parent / "stages" / "format_activation"
    options = ["--task", "math", "--data", eight, "--budget", 80]
    cli("eval", "--model", f"{other},{trained}", *options, "--out", tmp_path / "eval")
    summary = tmp_path / "eval" / "summary.json"
    cli("export", "--model", trained.parent, "--out", tmp_path / "agent", "--results", summary)
    card = ModelCard.load(tmp_path / "agent" / "README.md")
    assert card.data.library_name == "transformers" and card.text.count("| agent ") == 1 and "100.0%" in card.text
    assert all(part in card.text for part in ("llama.cpp", "cannot think latently", "self_conditioned", "Agent.from"))
    stored = card.text + (tmp_path / "agent" / "hybridlink.json").read_text()
    assert str(tmp_path.parent) not in stored
    unevaluated = trained.parent / "stages" / "hybridlink_activation"
    error = cli("export", "--model", unevaluated, "--out", tmp_path / "x", "--results", summary, ok=False)
    assert "no result for these weights" in error and not (tmp_path / "x").exists()


def test_an_export_replaces_nothing_unasked(cli, trained, base, tmp_path):
    command = ["export", "--model", trained, "--out"]
    cli(*command, tmp_path / "out")
    assert "pass --overwrite" in cli(*command, tmp_path / "out", ok=False)
    cli(*command, tmp_path / "out", "--overwrite")
    assert "is not an earlier export" in cli(*command, trained, "--overwrite", ok=False)
    assert "not a HybridLink checkpoint" in cli("export", "--model", base, "--out", tmp_path / "b", ok=False)


@pytest.mark.slow
def test_a_push_is_private_and_loads_back_by_its_hub_id_with_equal_logits(trained, model, tmp_path):
    with mock_hub(tmp_path / "home") as hub:
        # The first push leaves one weight file, which transformers would prefer to the shards of the second.
        hybridlink("export", "--model", save(model, tmp_path / "earlier"), "--push", "me/agent", env=hub.env)
        hybridlink("export", "--model", trained, "--push", "me/agent", "--max-shard-size", "200KB", env=hub.env)
        pushed = hub.repositories["me/agent"]
        assert pushed.private and "model.safetensors" not in pushed.files and b"me/agent" in pushed.files["README.md"]
        answer = hybridlink("ask", "--model", "me/agent", "--json", EIGHT[0]["question"], env=hub.env)
        assert json.loads(answer.stdout)["output"] == gold(load_model(trained), EIGHT[0]).output
        downloaded = tmp_path / "home" / "hub" / "models--me--agent" / "snapshots" / pushed.commit
        assert torch.equal(logits(load_model(downloaded)), logits(load_model(trained)))


@pytest.mark.slow
def test_a_refused_push_says_why_and_keeps_the_folder(trained, tmp_path):
    with mock_hub(tmp_path / "home") as hub:
        public = hub.repositories["me/open"] = Repository(private=False)
        command = ["export", "--model", trained, "--push", "me/open"]
        assert "is public; pass --public" in hybridlink(*command, env=hub.env, ok=False).stderr
        error = hybridlink(*command, "--out", tmp_path / "out", env=hub.env | {"HF_TOKEN": "expired"}, ok=False).stderr
        assert "hf auth login" in error and "Traceback" not in error
        assert not public.files and (tmp_path / "out" / "README.md").exists()
        assert "the Hub does not give it" in hybridlink("ask", "--model", "me/none", "Q", env=hub.env, ok=False).stderr
