"""An export runs without HybridLink: with its own `generate`, its chat template and its card's snippet, or plainly."""

import re
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, dynamic_module_utils, pipeline

from hybridlink.config.generation import Rules, Span
from hybridlink.episode import Thought
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model
from hybridlink.model.export import export_model
from hybridlink.model.span_rows import SpanRows
from rollout import Agent
from tests.support.tiny import CHATML, EIGHT, NO_SYSTEM, REWRITING, Adder, make_lookahead_model, make_model, save


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    """transformers copies a repository's code to this folder."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "modules").mkdir()
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:  # They are another test's.
        del sys.modules[name]


def exported(folder, out, **changes):
    export_model(folder, out, **changes)
    return out


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True), AutoTokenizer.from_pretrained(folder)


def prompt(tokenizer, question, *before):
    messages = [*before, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def ids_of(episode, model):
    """Return the ids as the export writes them: each latent step is its merged tokens, if any, and `<latent>`."""
    chunks = iter([chunk for thought in episode.of_type(Thought) if thought.merged for chunk in thought.chunk_ids])
    positions = model.lay_out([episode]).ids.tolist()
    return [token for at in positions for token in ([at] if at >= 0 else [*next(chunks, []), model.renderer.latent])]


def run_alone(program, typed, folder):
    """Run a program in a process that can import neither HybridLink nor what only it depends on."""
    absent = ["hybridlink", "rollout", "tools", "rewards", "eval", "trl", "peft", "datasets", "accelerate", "ray"]
    command = [sys.executable, "-I", "-c", f"import sys\nsys.modules |= dict.fromkeys({absent})\n{program}"]
    return subprocess.run(command, input=typed, capture_output=True, text=True, cwd=folder)


@pytest.mark.parametrize(("checkpoint", "cached"), [("trained", False), ("dense", True)])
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
    ours.head.weight.data[[*renderer.anchors]] *= 6  # A random model then often chooses them.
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


def test_merged_thoughts_are_the_engines_at_each_confidence_and_go_on_from_their_ids(tmp_path):
    ours = make_lookahead_model(tmp_path / "base", tied=False)
    ours.head.weight.data[[*ours.renderer.anchors]] *= 6
    out = exported(save(ours, tmp_path / "saved"), tmp_path / "out")
    (model, tokenizer), agent, sizes = plain(out), Agent.from_pretrained(out), {}
    questions = ["What is it?", "What is the sum of 12 and 34, then?", "Add", "Plan: 1", "check it", "9 times"]
    for confidence in (None, 0, 1):
        episodes = agent.run_many(questions, rules=Rules(budget=30, loop_window=0, confidence=confidence))
        sizes[confidence] = {size for episode in episodes for span in episode.of_type(Thought) for size in span.chunks}
        for question, episode in zip(questions, episodes, strict=True):
            start = torch.tensor([prompt(tokenizer, question)])
            ids = model.generate(start, max_new_tokens=min(18, episode.kv_positions), confidence=confidence)
            if episode.kv_positions > 18:
                ids = model.generate(ids, max_new_tokens=12, confidence=confidence)
            assert ids[0].tolist() == ids_of(episode, ours)
    assert sizes[1] == {1} and 4 in sizes[0] and len(sizes[None]) > 1
    with pytest.raises(ValueError, match="confidence must be between 0 and 1"):
        model.generate(start, confidence=2)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_loaded_as_a_plain_model_an_export_opens_no_span_and_we_still_get_its_true_weights(tmp_path, tied):
    ours = make_model(tmp_path / "base", tied=tied)
    renderer, question = ours.renderer, "What is the sum of 12 and 34, then?"
    ids = torch.tensor([[*renderer.prompt(question, None).ids, renderer.think]])
    state = ours.hidden(ours.embed(ids[0]), [ids.numel()])[-1]
    ours.head.weight.data[renderer.latent] = state.detach()  # The checkpoint is now sure to open a span here.
    saved = save(ours, tmp_path / "saved")
    out = exported(saved, tmp_path / "out")
    before, after = (AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, -1] for folder in (saved, out))
    assert before.argmax() == renderer.latent and after.softmax(-1)[renderer.latent] < 1 / renderer.size
    hot = {"do_sample": True, "temperature": 100.0, "top_k": 0, "max_new_tokens": 4, "num_return_sequences": 600}
    sampled = AutoModelForCausalLM.from_pretrained(out).generate(ids[:, -1:], **hot).unique().tolist()
    assert len(sampled) > 300 and renderer.latent not in sampled and renderer.end_latent not in sampled
    others = torch.arange(renderer.size)
    others = others[(others != renderer.latent) & (others != renderer.end_latent)]
    assert torch.equal(after[others], before[others])
    again = exported(out, tmp_path / "again")
    assert torch.equal(load_model(again).head.weight, ours.head.weight)

    rows, stored = SpanRows.read(out / "hybridlink.safetensors"), load_file(out / "model.safetensors")
    restored = {name: rows.restored(weight) for name, weight in stored.items()}  # vLLM's loader does this.
    torch.testing.assert_close(restored, load_file(saved / "model.safetensors"), atol=0, rtol=0)


def test_a_plain_export_hides_untrained_anchors_and_keeps_the_embeddings_of_those_in_its_prompt(tmp_path):
    ours = make_model(tmp_path / "base", tied=True)
    renderer, system = ours.renderer, "You may use <latent>."
    ours.agent_config = AgentConfig(system_prompt=system, untrained_anchors=("<think>", "</think>"))
    ids = torch.tensor([renderer.prompt("Why?", system).ids])
    ours.head.weight.data[renderer.think] = ours.hidden(ours.embed(ids[0]), [ids.numel()])[-1].detach()
    saved = save(ours, tmp_path / "saved")
    out = exported(saved, tmp_path / "out")
    before, after = (AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, -1] for folder in (saved, out))
    assert before.argmax() == renderer.think and after.softmax(-1)[[*renderer.anchors]].max() < 1 / renderer.size
    assert torch.equal(after[: renderer.think], before[: renderer.think])
    assert torch.equal(load_model(out).head.weight, ours.head.weight)


def test_an_export_at_a_pinned_revision_takes_its_link_from_that_revision(trained, model, tmp_path, monkeypatch):
    """The Hub's cache holds two commits of a repository, and `main` is the other one."""
    repository, pinned, newest = tmp_path / "hub" / "models--me--agent", "1" * 40, "2" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(newest)
    exported(save(model, tmp_path / "untrained"), repository / "snapshots" / newest)
    local, tokenizer = plain(exported(trained, repository / "snapshots" / pinned))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    from_hub = AutoModelForCausalLM.from_pretrained("me/agent", revision=pinned, trust_remote_code=True)
    ids = torch.tensor([prompt(tokenizer, EIGHT[0]["question"])])
    assert torch.equal(from_hub.generate(ids, max_new_tokens=40), local.generate(ids))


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
    card = (exported(trained, tmp_path / "out", question=EIGHT[0]["question"]) / "README.md").read_text()
    snippet = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    done = run_alone(snippet + "print(tokenizer.decode(ids[0, start:]).count('<latent>') - 2)", "3\n", tmp_path)
    episode = Agent.from_pretrained(trained, tools=[Adder()]).run(EIGHT[0]["question"])
    expected = f"<python>print(1+2)</python> gives: {episode.output}<|im_end|>\n{episode.latent_steps}\n"
    assert done.stdout == expected, done.stderr[-3000:]
    assert "pip install torch" in card and "<python>...</python>" in card
