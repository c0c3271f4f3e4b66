"""These tests take tiny chat models through `hybridlink compress`, and check its trajectories and its verdict."""

import gzip
import json
import os
import shutil
import subprocess
import sys

import pytest

import hybridlink
from hybridlink.config.loader import load_config
from hybridlink.data.io.rows import make_row
from hybridlink.data.toolbox import build_tools
from hybridlink.data.trajectories import gold_episode, parse_trajectory
from hybridlink.episode import Episode
from hybridlink.model.checkpoint import load_model, load_renderer, read_agent_config
from hybridlink.model.formats import format_of
from hybridlink.model.messages import read_messages
from hybridlink.model.schemas import tool_schemas
from hybridlink.training.sft.config import SFTConfig
from hybridlink.training.sft.examples import prepare
from hybridlink_compress.api import compress
from hybridlink_compress.options import CompressOptions
from hybridlink_compress.prompts import Prompts
from hybridlink_compress.trajectories import training_sample, with_span
from hybridlink_compress.verdict import verdict
from rollout import Rules, Sampling
from rollout.episode import generate, make_request
from rollout.loading import make_engine
from tests.compress.conftest import NUMBERS, PROBLEMS, REASONING, taught
from tests.support.tiny import CHATML, REWRITING, ROOT, make_model, make_tokenizer, read_lines, write_rows
from tests.support.vllm import CPU_BUILD, needs_vllm
from tools.settings import ToolSettings

TINY_SFT = {
    "lookahead": {"width": 64, "layers": 1},
    "lora": {"rank": 8, "alpha": 16},
    "stages": {
        "hybridlink_activation": {"epochs": 20, "lr": 1e-2},
        "self_conditioned": {"epochs": 80, "lr": 1e-2, "link_lr": 5e-3},
    },
}
METHODS = ["baseline", "no_thought", "concise", "ngram", "verified"]


def ids_of(model, episode, without=()):
    return [token for token in model.lay_out([episode]).ids.tolist() if token not in without]


def test_a_chat_model_becomes_an_agent_with_a_verdict_and_nothing_is_done_twice(cli, reasoner, tmp_path):
    out, config = tmp_path / "out", tmp_path / "sft.yaml"
    config.write_text(json.dumps(TINY_SFT))
    command = ["compress", "--model", reasoner, "--data", write_rows(tmp_path / "a.jsonl", NUMBERS), "--out", out]
    command += ["--budget", 40, "--timed", 2, "--confidences", "0.5,0.9", "--sft-config", config, "--sft.warmup", 0.05]
    printed = cli(*command)
    summary = json.loads((out / "eval" / "summary.json").read_text())
    baseline, _, _, ngram, verified, *hybrids = results = summary["results"]
    assert [result["method"] for result in results] == [*METHODS, "hybrid", "hybrid"]
    assert [result["confidence"] for result in hybrids] == [0.5, 0.9] and {result["timed"] for result in results} == {2}
    assert baseline["accuracy"] == verified["identical"] == ngram["identical"] == 1 and verified["fewer_passes"] > 2
    assert verified["kv_positions"] == baseline["kv_positions"] > hybrids[0]["kv_positions"]
    assert hybrids[0]["accuracy"] == hybrids[0]["thought_latently"] == 1
    assert read_agent_config(out / "final").confidence == summary["verdict"]["confidence"] == 0.5
    assert printed.startswith("Reasoning is ") and "Deploy " in printed
    page = (out / "report.html").read_text()
    assert "Deploy " in page and REASONING in page and str(tmp_path) not in page

    trained = {row["turns"][0]["question"] for row in read_lines(out / "trajectories.jsonl")}
    tested, validated = (
        {row["question"] for row in read_lines(out / folder / "episodes.jsonl")}
        for folder in ("eval", "held-out/validation")
    )
    assert (len(tested), len(validated)) == (4, 2) and not (
        trained & tested or trained & validated or tested & validated
    )
    episode = hybridlink.Agent.from_pretrained(out).run(NUMBERS[3]["question"])
    assert (episode.thoughts, episode.answer) == ([REASONING], "So 3")

    stored = [out / ".trajectories.jsonl.journal", out / "sft" / "metrics.jsonl", out / "eval" / "episodes.jsonl"]
    before = [path.read_bytes() for path in stored]
    assert cli(*command) == printed and [path.read_bytes() for path in stored] == before
    assert "--overwrite" in cli(*command, "--limit", 5, ok=False) and stored[0].read_bytes() == before[0]


def test_prompts_without_answers_are_scored_by_agreement_and_tools_run(chat_model, tmp_path):
    first, *others = ({"question": row["question"]} for row in PROBLEMS)
    sft = TINY_SFT | {"stages": {"hybridlink_activation": {"epochs": 2}}}
    options = {"tools": ["python"], "python": {"sandbox": "monty"}, "budget": 100, "confidences": [0.9], "timed": 1}
    done = compress(chat_model, others, tmp_path, test=[first], sft=sft, sample_temperature=0, **options)
    by_method = {result["method"]: result for result in done.results}
    assert done.verdict["measure"] == "agreement" and os.fspath(done) == str(tmp_path / "final")
    assert [(by_method[name]["accuracy"], by_method[name]["tool_calls"]) for name in ("baseline", "verified")] == [
        (1, 1)
    ] * 2


@pytest.mark.slow
def test_a_thinking_model_keeps_its_template_and_its_reply(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    (tokenizer := make_tokenizer(REWRITING)).add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    renderer = load_model(folder).renderer
    prompts = [renderer.prompt(row["question"], "Be brief.").ids for row in NUMBERS]
    replies = [renderer.encode(f"{REASONING}\n</think>\n\nDone. So {row['answer']}<|im_end|>") for row in NUMBERS]
    examples = [(prompt, prompt + reply) for prompt, reply in zip(prompts, replies, strict=True)]
    thinker = taught(folder, tmp_path / "thinker", examples, 150)
    rows = [row | {"system": "Be brief."} for row in NUMBERS]
    done = compress(thinker, rows, tmp_path / "out", sft=TINY_SFT, budget=40, timed=1, confidences=[0.5])
    baseline, *_, verified, hybrid = done.results
    assert baseline["accuracy"] == verified["identical"] == 1 and hybrid["kv_positions"] < baseline["kv_positions"]
    episode = hybridlink.Agent.from_pretrained(done).run(NUMBERS[3]["question"])
    assert (episode.segments[0].ids, episode.thoughts, episode.answer) == (prompts[3], [f"{REASONING}\n"], "Done. So 3")


@pytest.mark.slow
def test_raw_logs_are_prompts_and_template_arguments_reach_the_training(reasoner, tmp_path):
    """The model goes on as it was taught only under the template's arguments, and then may not think."""
    folder = shutil.copytree(reasoner, tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text("{% if enable_thinking is not false %}Think it over first. {% endif %}" + template.read_text())
    asked = [{"role": "user", "content": row["question"]} for row in NUMBERS[:8]]
    logs = [{"messages": [question, {"role": "assistant", "content": "No idea."}]} for question in asked]
    sft = TINY_SFT | {"stages": {"hybridlink_activation": {"epochs": 1}}}
    options = {"chat_template_kwargs": {"enable_thinking": False}, "sample_temperature": 0, "budget": 40, "timed": 1}
    done = compress(folder, logs, tmp_path / "out", sft=sft, **options)
    trajectories = read_lines(tmp_path / "out" / "trajectories.jsonl")
    assert {row["turns"][0]["rounds"][0]["assistant"][:-1] for row in trajectories} == {f"{REASONING} So "}
    assert [result["method"] for result in done.results] == METHODS
    trained = prepare(load_config(SFTConfig, tmp_path / "out" / "sft" / "config.yaml", [])).examples[0][0]
    assert load_renderer(folder)[0].decode(trained.segments[0].ids).startswith("<|im_start|>user")


class Parrot:
    def reset(self, **row):
        self.digit = row["seed"] % 5
        return f"What is a {self.digit}?"

    def respond(self, reply):
        self.reply = reply

    def get_reward(self):
        return float(self.reply.endswith(f"So {self.digit}"))


@pytest.mark.slow
def test_an_environment_makes_the_prompts_and_its_reward_is_the_score(reasoner, tmp_path):
    sizes = {"limit": 12, "validation_size": 3, "test_size": 3, "timed": 1, "confidences": [0.5], "budget": 40}
    done = hybridlink.compress(reasoner, out=tmp_path, environment=f"{__file__}:Parrot", sft=TINY_SFT, **sizes)
    assert done.verdict["measure"] == "reward" and done.results[0]["accuracy"] == done.results[4]["accuracy"] == 1
    assert done.results[5]["latent_steps"] > 0


@pytest.mark.parametrize(
    ("reply", "scorer", "span", "rest"),
    [
        ("Add them. It is 5.", "math", "Add them.", " It is 5."),
        ("Add.\n\nThe answer is 5. Ask me more!\n", "math", "Add.", "\n\nThe answer is 5. Ask me more!\n"),
        ("Steps:\n1. Add to get 5", "math", "Steps:", "\n1. Add to get 5"),
        (
            "Plan.\n```python\ndef f():\n    pass\n```\nDone.",
            "code",
            "Plan.",
            "\n```python\ndef f():\n    pass\n```\nDone.",
        ),
        ("Hello. How are you?", "qa", "Hello.", " How are you?"),
        ("<think>\nAdd. Check.\n</think>\n\nSure. 5", "math", "\nAdd. Check.\n", "\n\nSure. 5"),
        ("It is 3.5 in all.", "math", None, None),
        ("<think>\n\n</think>\n\nAdd. 5", "math", None, None),
    ],
)
def test_the_span_is_the_think_block_or_all_before_the_answer(model, reply, scorer, span, rest):
    expected = reply if span is None else f"<think><latent>{span}</latent></think>{rest}"
    assert with_span(reply, model.renderer, scorer) == expected


@pytest.mark.parametrize(
    ("template", "reply"),
    [(CHATML, "Plan: add. then done"), (CHATML, "<think>\nadd\n</think>\n\ndone"), (REWRITING, "\n</think>\n\ndone")],
)
def test_a_trajectory_gives_back_the_sampled_tokens_and_earlier_replies_take_no_loss(tmp_path, template, reply):
    model = make_model(tmp_path, template=template)
    renderer, roles = model.renderer, ["system", "user", "assistant", "user"]
    messages = read_messages([{"role": role, "content": f"Be brief, {role}."} for role in roles])
    sampled = [*renderer.encode(reply), renderer.end_of_turn]
    episode = Episode([format_of(renderer, "chat").prompt(messages), renderer.text(sampled)], "eos")
    row = training_sample(episode, renderer, "qa")["row"]
    gold = gold_episode(parse_trajectory(make_row(row, "test")), renderer, row["system"], text_only=True)
    assert ids_of(model, gold, renderer.anchors) == ids_of(model, episode, renderer.anchors)
    assert gold.sampled_tokens == len(sampled) + 2 * ("</think>" not in reply)


def test_a_trajectory_keeps_its_tool_calls_and_a_reply_that_was_cut_off_is_dropped(chat_model):
    plain, tools = load_model(chat_model), build_tools(["python"], ToolSettings(python={"sandbox": "monty"}))
    requests = [
        make_request(plain, "1 plus 2", Rules(budget=budget), Sampling(), 0, None, tool_schemas(tools))
        for budget in (99, 5)
    ]
    whole, cut = generate(make_engine(plain), requests, tools)
    model = load_model(chat_model, new_link=True)
    row = training_sample(whole, model.renderer, "math")["row"]
    assert row["turns"][0]["rounds"][0] == {
        "assistant": "<think><latent>Plan: add.</latent></think> Run it.",
        "tool_calls": [{"name": "python", "arguments": {"code": "print(1+2)"}, "result": "3"}],
    }
    gold = gold_episode(parse_trajectory(make_row(row, "test")), model.renderer, None, text_only=True)
    assert ids_of(model, gold, model.renderer.anchors) == ids_of(model, whole)
    assert training_sample(cut, model.renderer, "math") == {"flaw": "cut off"}


def test_no_question_is_in_two_splits_also_with_a_separate_test(tmp_path):
    rows = [row | {"question": change(row["question"])} for row in NUMBERS for change in (str, str.upper)]
    data, test = str(write_rows(tmp_path / "a.jsonl", rows)), str(write_rows(tmp_path / "b.jsonl", NUMBERS[:3]))
    for prompts in (Prompts(data, instruction="Go."), Prompts(data, instruction="Go.", test=test)):
        splits = prompts.split(CompressOptions(), None)
        questions = [{problem.question.lower() for problem in task.problems} for task in splits]
        assert all(questions) and sum(map(len, questions)) == len(set.union(*questions)) == len(NUMBERS)
        assert {(task.scorer, task.problems[0].question[-5:]) for task in splits} == {("math", "?\nGo.")}


@pytest.mark.parametrize(
    ("changes", "level", "deploy"),
    [
        ({}, True, "baseline"),
        ({"ngram": (1.5, 0), "verified": (1.4, 0)}, True, "ngram"),
        ({"verified": (2, -0.3), "no_thought": (9, -0.2)}, True, "verified"),
        ({"verified": (2, 0), "concise": (3, -0.02)}, True, "concise"),
        ({"verified": (2, 0), "hybrid": (3, -0.02)}, True, "hybrid"),
        ({"verified": (2, 0), "hybrid": (3, -0.02)}, False, "verified"),
        ({"verified": (2, 0), "hybrid": (3, -0.06)}, True, "verified"),
    ],
)
def test_the_verdict_takes_the_fastest_method_that_keeps_the_score_also_if_it_is_not_ours(changes, level, deploy):
    common = {"accuracy": 0.5, "n": 9, "timed": 1, "seconds": 1, "device": "cpu", "scorer": "math", "truncated": 0}
    common |= dict.fromkeys(
        ["forward_passes", "kv_positions", "fewer_passes", "fewer_kv", "fewer_passes_ended", "identical"], 1
    )

    def result(method, confidence=None):
        speedup, low = (9, 0) if confidence == 0.5 else changes.get(method, (1.05, 0))
        return common | {
            "method": method,
            "confidence": confidence,
            "speedup": speedup,
            "change": 0,
            "change_ci95": (low, 0.1),
        }

    results = [*map(result, METHODS), result("hybrid", 0.5), result("hybrid", 0.9)]
    found = verdict(results, 0.8, 0.9, level, agreement=False)
    assert found["deploy"] == deploy and f"({deploy}" in found["lines"][-1]


def test_bad_input_is_refused_before_anything_is_sampled_or_replaced(cli, base, trained, tmp_path):
    command = ["compress", "--data", write_rows(tmp_path / "a.jsonl", NUMBERS), "--out", out := tmp_path / "out"]
    assert "did you mean 'lora'" in cli(*command, "--model", base, "--sft.lroa.rank", 2, ok=False)
    assert "no plain chat model" in cli(*command, "--model", trained, ok=False)
    assert "nothing to train on" in cli(*command, "--model", base, "--test-size", 20, ok=False) and not out.exists()
    (out / "final").mkdir(parents=True)
    assert "is not the output of `compress`" in cli(*command, "--model", base, "--overwrite", ok=False)
    (out / "final").rmdir()
    assert "raise --budget. 14 replies: 14 cut off" in cli(*command, "--model", base, "--budget", 2, ok=False)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["compress", pytest.param("compress-gpu", marks=needs_vllm)])
def test_the_make_targets_run_on_a_tiny_model(reasoner, tmp_path, target):
    rows = [row | {"question_text": row["question"]} for row in NUMBERS]
    parts = {"mawps/train": rows[:5], "asdiv_a/train": rows[5:9], "gsm8k/train": rows[:16]}
    for name, own in (parts | {"gsm8k/test": rows[16:], "svamp/test": rows[16:]}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, own)).encode()))
    variables = {"PYTHON": sys.executable, "DATA": tmp_path, "OUT": tmp_path / "out", "CHAT_MODEL": reasoner}
    variables |= {"VALIDATION": 2, "TIMED": 1, "BUDGET": 40, "ARGS": "--sft.lookahead.width 64"}
    command = ["make", target, *(f"{name}={value}" for name, value in variables.items())]
    env = os.environ | (CPU_BUILD if target == "compress-gpu" else {})
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0 and "Deploy " in done.stdout, done.stdout[-3000:] + done.stderr[-6000:]
    results = json.loads((tmp_path / "out" / "eval" / "summary.json").read_text())["results"]
    assert [(result["method"], result["n"]) for result in results[:6]] == [(name, 4) for name in (*METHODS, "hybrid")]
    if target == "compress-gpu":
        speed = json.loads((tmp_path / "out" / "throughput.json").read_text())
        assert speed["stock"]["accuracy"] == 1 and speed["merged"]["n"] == 4 and speed["ratio"] > 0
