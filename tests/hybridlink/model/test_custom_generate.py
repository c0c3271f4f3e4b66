"""An export without HybridLink: its `generate`, its chat template and its card's snippet."""

import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, dynamic_module_utils, pipeline

from hybridlink.config.generation import Rules, Span
from hybridlink.model.checkpoint import load_model
from hybridlink.model.export import write_export
from hybridlink.model.hybrid import AgentConfig
from rollout import Agent
from tests.support.tiny import CHATML, EIGHT, NO_SYSTEM, REWRITING, Adder, make_model, save


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    """Where transformers copies a repository's code."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "modules").mkdir()


def exported(folder, out, **changes):
    write_export(folder, out, str(out), None, "5GB", changes)
    return out


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True), AutoTokenizer.from_pretrained(folder)


def prompt(tokenizer, question, *before):
    messages = [*before, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def ids_of(episode, model):
    """As the export writes them, with `<latent>` for each step."""
    ids = model.lay_out([episode]).ids
    return ids.masked_fill(ids < 0, model.renderer.latent).tolist()


def run_alone(program, typed, folder):
    """In a process that can import neither HybridLink nor what only it depends on."""
    absent = [
        "hybridlink",
        "rollout",
        "tools",
        "rewards",
        "eval",
        "trl",
        "peft",
        "datasets",
        "accelerate",
        "ray",
        "vllm",
    ]
    command = [sys.executable, "-I", "-c", f"import sys\nsys.modules |= dict.fromkeys({absent})\n{program}"]
    return subprocess.run(command, input=typed, capture_output=True, text=True, cwd=folder)


@pytest.mark.parametrize("cached", [True, False], ids=["with a cache", "from the ids"])
@pytest.mark.parametrize("checkpoint", ["trained", "dense"])
def test_an_export_gives_our_tokens_and_latent_steps_through_a_tool_call(request, tmp_path, checkpoint, cached):
    folder = request.getfixturevalue(checkpoint)
    model, tokenizer = plain(exported(folder, tmp_path / "out"))
    agent, ours = Agent.from_pretrained(folder, tools=[Adder()]), load_model(folder)
    for row in EIGHT[:3]:
        options = {"past_key_values": DynamicCache(config=model.config)} if cached else {}
        ids = model.generate(torch.tensor([prompt(tokenizer, row["question"])]), **options)[0].tolist()
        assert tokenizer.decode(ids).endswith("</python>")
        ids += tokenizer.encode(row["rounds"][0]["tool_result"])
        episode = agent.run(row["question"])
        assert episode.latent_steps > 2 and model.generate(torch.tensor([ids]), **options)[0].tolist() == ids_of(
            episode, ours
        )


@pytest.mark.parametrize(
    ("family", "template", "rule"),
    [
        ("llama", CHATML, "head"),
        ("gemma3_text", NO_SYSTEM, "cosine"),
        ("qwen3", REWRITING, "sampled"),
        ("gpt2", None, "head"),
    ],
    ids=["llama", "gemma3", "qwen3", "gpt2"],
)
def test_any_family_template_and_exit_rule_give_our_episodes(tmp_path, family, template, rule):
    ours = make_model(tmp_path / "base", family=family, template=template, tied=False)
    renderer, system = ours.renderer, 'It\'s "{{ 7 * 7 }}" {%- x %} \\n\n\N{EARTH GLOBE AMERICAS} in <think>'
    ours.agent_config = AgentConfig(system_prompt=system, span=Span(exit_rule=rule, min_steps=1, max_steps=5))
    ours.head.weight.data[[*renderer.anchors]] *= 6  # so that a random model often chooses them
    ours.link.post_ln.bias.data = 0.5 * ours.embedder.table.weight.data[renderer.end_latent]
    out = exported(save(ours, tmp_path / "saved"), tmp_path / "out")
    model, tokenizer = plain(out)
    assert prompt(tokenizer, "Q", {"role": "system", "content": "Own"}) == renderer.prompt("Q", "Own").ids
    assert load_model(out).renderer.tokenizer.chat_template == template

    questions = ["What is it?", "What is the sum of 12 and 34, then?", "Add", "Plan: 1", "check it", "9 times"]
    episodes = Agent.from_pretrained(out).run_many(questions, rules=Rules(budget=40, loop_window=0))
    assert sum(episode.latent_steps for episode in episodes) > 4
    tokenizer.pad_token, tokenizer.padding_side = "<|endoftext|>", "left"
    batch = tokenizer.pad({"input_ids": [prompt(tokenizer, question) for question in questions]}, return_tensors="pt")
    for row, mask, episode in zip(
        model.generate(**batch, max_new_tokens=40), batch.attention_mask, episodes, strict=True
    ):
        ids, expected = row[int((mask == 0).sum()) :].tolist(), ids_of(episode, ours)
        assert ids[: len(expected)] == expected and {*ids[len(expected) :]} <= {0}


def test_its_code_runs_only_if_trusted_and_serves_pipelines_and_sampling(trained, tmp_path):
    out = exported(trained, tmp_path / "out")
    messages = [{"role": "user", "content": EIGHT[0]["question"]}]
    generator = pipeline("text-generation", str(out), trust_remote_code=True)
    assert generator(messages, do_sample=False)[0]["generated_text"][-1]["content"].endswith("print(1+2)</python>")
    model, ids = generator.model, torch.tensor([prompt(generator.tokenizer, "What is 1 plus 2?")] * 4)
    torch.manual_seed(0)
    hot = {"do_sample": True, "temperature": 9.0, "max_new_tokens": 8}
    assert (
        len(model.generate(ids, **hot).unique(dim=0)) == 4
        and len(model.generate(ids, **hot, top_k=1).unique(dim=0)) == 1
    )
    with pytest.raises(ValueError, match="does not take num_beams"):
        model.generate(ids, num_beams=2)

    (out / "custom_generate" / "generate.py").write_text("raise SystemError('ran')")
    AutoModelForCausalLM.from_pretrained(out)
    assert "</answer>" in Agent.from_pretrained(out, tools=[Adder()]).run(EIGHT[0]["question"]).output
    with pytest.raises(SystemError, match="ran"):
        plain(out)


@pytest.mark.slow
def test_the_cards_snippet_runs_without_hybridlink(trained, tmp_path):
    card = (exported(trained, tmp_path / "out") / "README.md").read_text()
    snippet = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("What is 37 * 43?", EIGHT[0]["question"])
    done = run_alone(snippet + "print(tokenizer.decode(ids[0, start:]).count('<latent>') - 2)", "3\n", tmp_path)
    episode = Agent.from_pretrained(trained, tools=[Adder()]).run(EIGHT[0]["question"])
    expected = f"<python>print(1+2)</python> gives: {episode.output}<|im_end|>\n{episode.latent_steps}\n"
    assert done.stdout == expected, done.stderr[-3000:]
    assert "pip install torch" in card and "<python>...</python>" in card
