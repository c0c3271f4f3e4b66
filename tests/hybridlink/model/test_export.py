"""`hybridlink export` writes folders that plain transformers loads, and pushes them with the real client."""

import json
import re
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

from hybridlink.config.generation import Rules
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model
from hybridlink.model.export import OWN_FILES, export_model
from hybridlink.model.weights import make_trainable, trainable
from hybridlink.training.config import TrainingConfig
from hybridlink.training.rl.config import RLConfig
from hybridlink.utils.outputs import own_files
from rollout import Agent
from tests.support.mock_hub import Repository, mock_hub
from tests.support.tiny import EIGHT, gold, make_lookahead_model, make_model, save


def logits(model):
    """Return the logits, [positions, vocabulary], of an episode whose spans hold the link's own outputs."""
    layout = model.lay_out([gold(model, EIGHT[0])])
    with torch.no_grad():
        states = model.hidden(model.embed(layout.ids), layout.lengths)
        return model.head.logits(torch.cat([states, model.hidden(model.think(states), layout.lengths)]))


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("gemma", True)])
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
    latent = AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("<latent>")
    start = ids.tolist().index(latent)
    theirs, ours = plain(ids[None, :start]).logits[0, :, : model.renderer.size], expected[:start]
    text = [token for token in range(model.renderer.size) if token not in (latent, model.renderer.end_latent)]
    torch.testing.assert_close(theirs[:, text], ours[:, text], atol=1e-3, rtol=0)
    assert latent == model.renderer.latent and latent in ours.argmax(-1) and latent not in theirs.argmax(-1)


def test_the_card_has_the_recipe_the_limits_and_only_these_weights_results(cli, trained, eight, tmp_path):
    other = trained.parent / "stages" / "format_activation"
    options = ["--task", "math", "--data", eight, "--budget", 80]
    cli("eval", "--model", f"{other},{trained}", *options, "--out", tmp_path / "eval")
    summary = tmp_path / "eval" / "summary.json"
    cli("export", "--model", trained.parent, "--out", tmp_path / "agent", "--results", summary)
    card = ModelCard.load(tmp_path / "agent" / "README.md")
    assert card.data.library_name == "transformers" and card.text.count("| agent ") == 1 and "100.0%" in card.text
    assert all(part in card.text for part in ("llama.cpp", "cannot think latently", "self_conditioned", "Agent.from"))
    assert "`hybrid` thinks latently" in card.text and "<(python)>" in card.text and "tools=[...]" not in card.text
    stored = card.text + (tmp_path / "agent" / "hybridlink.json").read_text()
    assert str(tmp_path.parent) not in stored
    edited = shutil.copytree(trained, tmp_path / "edited") / "hybridlink.json"
    edited.write_text(edited.read_text().replace("Be brief.", "Be slow."))
    for unevaluated in (trained.parent / "stages" / "hybridlink_activation", edited.parent):
        error = cli("export", "--model", unevaluated, "--out", tmp_path / "x", "--results", summary, ok=False)
        assert "no result for this checkpoint" in error and not (tmp_path / "x").exists()


@pytest.mark.parametrize("stored", ["filtered", "unfiltered"])
def test_no_secret_and_no_local_path_is_published(model, tmp_path, stored):
    secrets = {
        "environment": {"shop": "mcp:serve --api-key SECRET/SECRET", "game": "http://SECRET.test/SECRET"},
        "distillation": {"teacher": "/home/SECRET/teacher"},
        "data": "/home/SECRET/tasks.jsonl",
        "reward": {"functions": "/home/SECRET/rewards.py:tidy"},
    }
    config = RLConfig(model="Qwen/Qwen3-8B", output="SECRET", lr=0.5, **secrets)
    recipe = config.recipe("rl")
    assert "SECRET" not in json.dumps(recipe)
    if stored == "unfiltered":
        tails = ["server.py --api-key SECRET", "SECRET", "mcp:serve SECRET"]
        recipe = {"stage": "rl", **config.model_dump(mode="json", exclude={"output"}), "environment": tails}
    model.agent_config = AgentConfig(recipe=[recipe])
    export_model(save(model, tmp_path / "saved"), out := tmp_path / "out")
    published = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert b"SECRET" not in published and str(tmp_path).encode() not in published
    card = ModelCard.load(out / "README.md")
    assert card.data.base_model == "Qwen/Qwen3-8B"
    assert all(part in card.text for part in ("tasks.jsonl", "rewards.py:tidy", "teacher: teacher", "lr: 0.5"))
    assert ("dual_clip" in card.text) == (stored == "unfiltered")


def test_the_card_describes_a_lookahead_agent_and_its_own_task(cli, tmp_path):
    model = make_lookahead_model(tmp_path / "base", max_chunk=4)
    schema = {"type": "function", "function": {"name": "run_sql", "description": "Runs a query."}}
    own = {"format": "chat", "system_prompt": "You write SQL.", "tool_schemas": (schema,)}
    model.agent_config = model.agent_config.model_copy(update=own)
    cli("export", "--model", save(model, tmp_path / "saved"), "--out", tmp_path / "out", "--question", "Top city?")
    card = (tmp_path / "out" / "README.md").read_text()
    assert all(part in card for part in ("up to 4 tokens", "0.3", "You write SQL.", "run_sql: Runs a query."))
    assert "Top city?" in card and f"tools = {[schema]}" in card and "--tool-call-parser hermes" in card
    export_model(tmp_path / "saved", tmp_path / "out", tools=["look"], overwrite=True)
    card = (tmp_path / "out" / "README.md").read_text()
    assert "run_sql" not in card and "Agent.from_pretrained('out', tools=[...])" in card


def test_a_text_only_export_is_a_plain_model_whose_snippet_writes_our_text_mode(cli, trained, tmp_path, capsys):
    question, out = EIGHT[0]["question"], tmp_path / "out"
    cli("export", "--model", trained, "--out", out)
    cli("export", "--model", trained, "--out", out, "--text-only", "--question", question, "--overwrite")
    assert not [*out.rglob("*.py"), *out.glob("hybridlink.*")]
    ours = Agent.from_pretrained(trained).run(question, rules=Rules(text_only=True, budget=20))
    snippet = re.search(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1]
    snippet = snippet.replace("name = 'out'", f"name = {str(out)!r}").replace("=4096", "=20").replace("(6)", "(1)")
    exec(snippet, names := {"input": lambda _: "0"})
    first = ours.segments[1].ids
    assert (
        names["ids"][0, names["start"] :][: len(first)].tolist() == first and "<latent>" not in capsys.readouterr().out
    )
    assert "pass --overwrite" in cli("export", "--model", trained, "--out", out, ok=False)


def test_an_export_replaces_nothing_unasked(cli, trained, base, tmp_path):
    command = ["export", "--model", trained, "--out"]
    theirs = [tmp_path / "out" / name for name in (".git/HEAD", "LICENSE", "custom_generate/notes.txt")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    cli(*command, tmp_path / "out", "--max-shard-size", "200KB")
    written = {path for path in (tmp_path / "out").rglob("*") if path.is_file()} - {*theirs}
    assert written == {*own_files(tmp_path / "out", OWN_FILES)}
    assert "pass --overwrite" in cli(*command, tmp_path / "out", ok=False)
    cli(*command, tmp_path / "out", "--overwrite")
    assert all(path.read_text() == "mine" for path in theirs) and not [*(tmp_path / "out").glob("model-*")]
    assert "is not an earlier export" in cli(*command, trained, "--overwrite", ok=False)
    assert "not a HybridLink checkpoint" in cli("export", "--model", base, "--out", tmp_path / "b", ok=False)


@pytest.mark.slow
def test_a_push_is_private_and_loads_back_by_its_hub_id_with_equal_logits(cli, trained, model, tmp_path):
    with mock_hub(tmp_path / "home") as hub:
        # The first push leaves one weight file, which transformers would prefer to the shards of the second.
        cli("export", "--model", save(model, tmp_path / "earlier"), "--push", "me/agent")
        (out := tmp_path / "out").mkdir()
        (out / ".env").write_text("KEY=1")
        cli("export", "--model", trained, "--out", out, "--push=agent", "--max-shard-size=200KB")
        pushed = hub.repositories["me/agent"]
        assert pushed.private and "model.safetensors" not in pushed.files and b"me/agent" in pushed.files["README.md"]
        assert ".env" not in pushed.files and "custom_generate/generate.py" in pushed.files
        answer = cli("ask", "--model", "me/agent", "--json", EIGHT[0]["question"])
        assert json.loads(answer)["output"] == gold(load_model(trained), EIGHT[0]).output
        assert torch.equal(logits(load_model("me/agent")), logits(load_model(trained)))


@pytest.mark.slow
def test_a_refused_push_says_why_and_keeps_the_folder(cli, trained, tmp_path):
    with mock_hub(tmp_path / "home") as hub, pytest.MonkeyPatch.context() as environment:
        public = hub.repositories["me/open"] = Repository(private=False)
        command = ["export", "--model", trained, "--push", "me/open"]
        assert "is public; pass --public" in cli(*command, ok=False)
        private = hub.repositories["me/closed"] = Repository(private=True)
        assert "is private" in cli(*command[:-1], "me/closed", "--public", ok=False)
        assert "the Hub does not give it" in cli("ask", "--model", "me/none", "Q", ok=False)
        environment.setenv("HF_TOKEN", "expired")
        assert "hf auth login" in cli(*command, "--out", tmp_path / "out", ok=False)
        assert not public.files and not private.files and (tmp_path / "out" / "README.md").exists()
