"""A stored checkpoint in the chat format runs in the engine, and as an export without HybridLink."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from hybridlink.config.generation import Rules, Sampling
from hybridlink.data.io.rows import make_row
from hybridlink.data.trajectories import gold_episode, parse_trajectory
from hybridlink.episode import Text
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model
from hybridlink.model.messages import to_messages
from rollout import Agent
from rollout.episode import make_request
from tests.hybridlink.model.test_custom_generate import exported, ids_of, modules, run_alone  # noqa: F401
from tests.support import chat
from tests.support.chat import MESSAGES, SAMPLE, TOOLS
from tests.support.tiny import make_model, read_lines, save

OPENING = [{"role": "assistant", "content": "Hi."}, {"role": "user", "content": "5 and 6?"}]


def look(order: str):
    """Does look."""
    return {"5": "sent", "6": "lost"}[order]


def episode_of(folder):
    return Agent.from_pretrained(folder, tools=[look]).run(OPENING, rules=Rules(budget=300))


def test_the_stored_checkpoint_thinks_speaks_and_calls_in_parallel():
    assert json.loads((SAMPLE / "final" / "hybridlink.json").read_text())["format_version"] == 2
    episode = episode_of(SAMPLE / "final")
    *_, asking, sent, lost, reply = to_messages(episode)
    assert [call["function"]["arguments"] for call in asking["tool_calls"]] == [{"order": "5"}, {"order": "6"}]
    assert [message["content"] for message in (asking, sent, lost, reply)] == ["Wait.", "sent", "lost", "5 is sent."]
    assert episode.latent_steps > 4 and episode.end == "eos"


def test_an_agent_shows_its_functions_as_schemas():
    episode = Agent.from_pretrained(SAMPLE / "final", tools=[look]).run("Q", rules=Rules(budget=1))
    assert "\nlook(order: string) Does look.<" in load_model(SAMPLE / "final").renderer.tokenizer.decode(
        episode.segments[0].ids
    )


def snippet_of(out):
    snippet = re.search(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1]
    snippet = snippet.replace("tools = []", f"tools = {TOOLS[:1]}").replace("name = 'out'", f"name = {str(out)!r}")
    return re.sub("(?m)^messages = .*", f"messages = {OPENING}", snippet)


@pytest.mark.slow
def test_the_cards_snippet_gives_our_ids_through_parallel_calls_without_hybridlink(tmp_path):
    out = exported(SAMPLE / "final", tmp_path / "out")
    done = run_alone(snippet_of(out) + "print([reply['content'], ids[0].tolist()])", "sent\nlost\n", tmp_path)
    assert done.stdout.endswith(f"\n{['5 is sent.', ids_of(episode_of(out), load_model(out))]}\n"), done.stderr[-3000:]
    card = (out / "README.md").read_text()
    assert "<result>" not in card and '<tool_call>{"name": "NAME"' in card


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think"])
def test_the_cards_snippet_reads_a_templates_own_calls_and_appends_our_results(tmp_path, name):
    model = make_model(tmp_path / "base", template=chat.template(name))
    model.agent_config = AgentConfig(format="chat", system_prompt="Be brief.")
    out = exported(save(model, tmp_path / "saved"), tmp_path / "out")
    record = read_lines(SAMPLE / "trajectories.jsonl")[1]
    trajectory = parse_trajectory(make_row(record | {"turns": record["turns"][1:]}, "here"))
    gold = gold_episode(trajectory, model.renderer, "Be brief.", text_only=True)
    replies = gold.of_type(Text)
    script = SimpleNamespace(config=model.backbone.config)  # This stands in for a model that knows the syntax.
    script.generate = lambda ids, **_: torch.cat([ids, torch.tensor([next(replies).ids])], dim=1)
    outputs = iter(["sent", "lost"])
    names = {"input": lambda _: next(outputs), "model": script}
    exec(re.sub("(?m)^model = .*", "", snippet_of(out)).replace(str(OPENING), str(OPENING[1:])), names)
    assert names["ids"][0].tolist() == ids_of(gold, model) and names["reply"]["content"] == "5 is sent."


def test_the_cards_snippet_shows_the_built_in_tools(tmp_path):
    out, names = exported(SAMPLE / "final", tmp_path / "out", tools=("python",)), {}
    exec(snippet_of(out).partition("control =")[0], names)
    assert names["ids"][0].tolist() == make_request(load_model(out), OPENING, Rules(), Sampling(), 0).prompt.ids


@pytest.mark.parametrize("name", ["qwen2_5", "smollm2", "gemma3"])
def test_an_exports_template_gives_our_prompt(tmp_path, name):
    model = make_model(tmp_path / "base", template=chat.template(name))
    model.agent_config = AgentConfig(format="chat", system_prompt="Be brief.")
    out = exported(save(model, tmp_path / "saved"), tmp_path / "out")
    again, tokenizer = load_model(out), AutoTokenizer.from_pretrained(out)
    assert again.renderer.tokenizer.chat_template == chat.template(name)
    # The tiny tokenizer lacks Gemma's end token, so only its first turn can be compared.
    messages = MESSAGES[1:2] if name == "gemma3" else MESSAGES[1:]
    ours = make_request(again, messages, Rules(), Sampling(), 0, tools=TOOLS).prompt
    assert tokenizer.decode(ours.ids) == tokenizer.apply_chat_template(
        messages, TOOLS, add_generation_prompt=True, tokenize=False
    )
