"""`hybridlink eval`, and the statistics behind it."""

import json

import pytest
from tiny import EIGHT, gold, read_lines, write_rows

from eval.runner import judge
from eval.statistics import ci95
from eval.summary import summarise
from hybridlink.data.problems import Problem
from hybridlink.episode import Episode, Observation, Prompt, Text
from hybridlink.model.checkpoint import load_model


def evaluate(cli, out, *options):
    printed = cli("eval", "--task", "math", "--out", out, *options)
    return json.loads((out / "summary.json").read_text()), read_lines(out / "episodes.jsonl"), printed


def test_a_summary_counts_costs_and_records_how_it_was_made(cli, base, trained, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [*EIGHT[:3], EIGHT[3] | {"answer": "99"}])
    options = ["--data", data, "--budget", 80, "--seed", 3, "--span.max_steps", 30, "--engine.max-batch", 3]
    summary, episodes, printed = evaluate(cli, tmp_path / "out", "--model", f"{base},{trained}", *options)
    plain, hybrid = summary["results"]
    assert (plain["model"], plain["method"], plain["latent_steps"]) == (str(base), "baseline", 0)
    assert episodes[0]["question"] == EIGHT[0]["question"] and "\\boxed" in plain["instruction"]
    expected = [gold(load_model(trained), row) for row in EIGHT[:4]]
    for count in ("text_tokens", "latent_steps", "forward_passes", "tool_calls"):
        assert hybrid[count] == sum(getattr(episode, count) for episode in expected) / 4
    assert hybrid["forward_passes"] == hybrid["text_tokens"] + hybrid["latent_steps"]
    facts = {"task": "math", "method": "hybrid", "n": 4, "accuracy": 0.75, "truncated": 0, "unparsed": 0}
    facts |= {"scorer": "math", "thought_and_acted": 1, "span": {"exit_rule": "head", "min_steps": 2, "max_steps": 30}}
    assert facts.items() <= hybrid.items() and hybrid["ci95"][0] < 0.75 < hybrid["ci95"][1]
    settings = summary["settings"]
    assert {"seed": 3, "budget": 80, "temperature": 0, "top_p": 1, "backend": "hf"}.items() <= settings.items()
    assert settings["engine"]["max_batch"] == 3 and summary["format_version"] == 1
    rows = [(row["id"], row["prediction"], row["score"], row["end_reason"]) for row in episodes[4:]]
    assert rows == [("0", "3", 1, "eos"), ("1", "7", 1, "eos"), ("2", "6", 1, "eos"), ("3", "15", 0, "eos")]
    assert "75.0%" in printed and " steps]</latent>" in printed


def test_a_token_cap_shows_as_truncation(cli, trained, eight, tmp_path):
    summary, episodes, _ = evaluate(cli, tmp_path, "--model", trained, "--data", eight, "--budget", 16)
    assert [summary["results"][0][key] for key in ("accuracy", "truncated", "unparsed")] == [0, 8, 0]
    assert {(row["end_reason"], row["prediction"], row["forward_passes"]) for row in episodes} == {("budget", None, 16)}


def test_wrong_cut_off_unparsed_and_failed_are_counted_apart_and_the_prompt_is_never_scored():
    problem = Problem("0", "Reply as in <answer>\\boxed{5}</answer>", ("5",))

    def outcome(text, end="eos", *more):
        return judge(problem, Episode([Prompt([], problem.question), Text([], text), *more], end), "math")

    outcomes = [outcome("\\boxed{5}"), outcome("\\boxed{6}"), outcome("so far 5", "budget"), outcome("No idea.")]
    outcomes.append(outcome("\\boxed{6}", "eos", Observation([], "\\boxed{5}", "python", "failed")))
    records = [one.episode.record() | {"prediction": one.prediction, "score": one.score} for one in outcomes]
    summary = summarise([record | {"index": index} for index, record in enumerate(records)])
    assert [summary[key] for key in ("accuracy", "wrong", "truncated", "unparsed", "tool_failures")] == [
        0.2,
        1,
        1,
        1,
        1,
    ]


def test_methods_follow_the_checkpoint(cli, base, trained, eight, tmp_path):
    options = ["--data", eight, "--max_samples", 2, "--budget", 80]
    summary, *_ = evaluate(cli, tmp_path, "--model", trained, "--method", "hybrid,text", *options)
    assert [(row["method"], row["n"], row["latent_steps"] > 0) for row in summary["results"]] == [
        ("hybrid", 2, True),
        ("text", 2, False),
    ]
    error = cli("eval", "--task", "math", "--model", base, "--method", "hybrid", *options, ok=False)
    assert "has no trained HybridLink" in error


def test_work_that_the_sandbox_cannot_do_is_refused_and_not_scored(cli, trained, eight, tmp_path):
    sandbox = ["--python.sandbox", "monty", "--python.requires", "[sympy]"]
    error = cli("eval", "--model", trained, "--task", "math", "--data", eight, "--out", tmp_path, *sandbox, ok=False)
    assert "'sympy'" in error and not (tmp_path / "summary.json").exists()


def test_intervals_are_wilsons():
    assert ci95([1] * 81 + [0] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert ci95([0] * 20) == pytest.approx((0, 0.1611), abs=1e-4)
