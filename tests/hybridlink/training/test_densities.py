"""A stored checkpoint with several densities lets each request pick one."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils

from hybridlink.episode import Thought
from hybridlink.errors import InputError
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model
from hybridlink.training.rl.setup import prepare as prepare_rl
from rollout import Agent, Rules, Sampling
from rollout.episode import make_request
from tests.support.tiny import EIGHT, ROOT, read_lines, rl_settings

QUESTION = EIGHT[0]["question"]


@pytest.fixture
def dial():
    return ROOT / "tests/samples/v2/dense/surprisal/final"


@pytest.fixture
def steps(dial):
    """The stored episodes have this many latent steps at each density."""
    stored = read_lines(dial.parent / "episodes.jsonl")
    return {row["density"]: row["spans"][0]["steps"] for row in stored if row["question"] == QUESTION}


def test_a_request_picks_the_density(dial, steps, dense, cli):
    agent = Agent.from_pretrained(dial, tool_settings={"python": {"sandbox": "monty"}})
    episodes = [agent.run(QUESTION, rules=Rules(density=density, budget=20)) for density in (None, 2, 4)]
    assert [next(episode.of_type(Thought)).steps for episode in episodes] == [steps[2], steps[2], steps[4]]
    assert "this model has 2, 4, and not 3" in cli("ask", "--model", dial, "--density", 3, "Q", ok=False)
    assert "no choice" in cli("ask", "--model", dense, "--density", 3, "Q", ok=False)


def test_only_a_checkpoint_with_densities_needs_the_newer_format(dial, tmp_path, cli, dense):
    for name, model in (("new", dial), ("old", dense)):
        cli("export", "--model", model, "--out", tmp_path / name)
    new, old = (json.loads((tmp_path / name / "hybridlink.json").read_text()) for name in ("new", "old"))
    assert (new["format_version"], new["densities"]) == (2, [2, 4])
    assert old["format_version"] == 1 and "densities" not in old


def test_an_export_takes_the_density_in_its_chat_template(dial, steps, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "modules").mkdir()
    cli("export", "--model", dial, "--out", tmp_path / "out")
    ours, tokenizer = load_model(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)

    def ids(system, density):
        messages = [{"role": "system", "content": system}] * (system is not None) + [
            {"role": "user", "content": QUESTION}
        ]
        theirs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, density=density)["input_ids"]
        assert theirs == make_request(ours, messages, Rules(density=density), Sampling(), 0).prompt.ids
        return theirs

    for system in ("Own.", "", "Thought density: 4\nOwn."):
        assert ids(system, 2) != ids(system, 4) and ids(system, None) == ids(system, 4 if "4" in system else 2)
    for density, count in steps.items():
        generated = stock.generate(torch.tensor([ids(None, density)]), max_new_tokens=14, do_sample=False)
        assert generated[0].tolist().count(ours.renderer.latent) == 1 + count
    with pytest.raises(Exception, match=r"one of \[2, 4\]"):
        ids(None, 3)
    assert "2, 4 tokens: the first, unless you pass `density=`" in (tmp_path / "out" / "README.md").read_text()


def test_rl_takes_a_density_for_each_source_and_checks_it_at_once(dial, eight, tmp_path):
    data = str(eight)
    config = rl_settings(dial, data, tmp_path, validation={"data": data, "rules": {"density": 4}})
    config = type(config)(**config.model_dump() | {"data": [data, {"path": data, "density": 4}]})
    assert [task.rules(config.rules).density for task in config.data] == [None, 4]
    assert "Thought density: 4" in load_model(dial).renderer.decode(
        prepare_rl(config).heldout_episodes[0].segments[0].ids
    )
    with pytest.raises(InputError, match="and not 3"):
        prepare_rl(rl_settings(dial, data, tmp_path, rules={"density": 3}))


def test_a_system_prompt_is_left_alone_without_densities():
    assert AgentConfig().with_density("Thought density: 3", None) == "Thought density: 3"
