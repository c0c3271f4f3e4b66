"""These tests cover `hybridlink eval` and the statistics behind it."""

import itertools
import json
import shutil
from types import SimpleNamespace

import pytest

from eval.reports.comparison import compare_runs
from eval.runner.folder import Label
from eval.runner.in_memory import final_answer, outcome_of
from eval.runner.methods import attempt
from eval.runner.summary import summarise
from eval.statistics import ci95, pass_at
from eval.tasks.task import Task
from hybridlink.cli import main
from hybridlink.data.problems import Problem
from hybridlink.episode import Episode, Observation, Prompt, Text
from hybridlink.model.checkpoint import load_model
from hybridlink.utils.files import locked
from rollout.envs.base import ToolEnvironment
from rollout.loading import make_engine
from rollout.options import Generation
from tests.support.tiny import (
    CHATML,
    EIGHT,
    REWRITING,
    gold,
    hybridlink,
    make_base,
    make_tokenizer,
    read_lines,
    write_rows,
)
from tests.support.vllm import CPU_BUILD, needs_vllm
from tools.sandbox.python import PythonTool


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
    assert hybrid["forward_passes"] == hybrid["kv_positions"] == hybrid["text_tokens"] + hybrid["latent_steps"]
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
        return outcome_of(problem, Episode([Prompt([], problem.question), Text([], text), *more], end), "math")

    outcomes = [outcome("\\boxed{5}"), outcome("\\boxed{6}"), outcome("so far 5", "budget"), outcome("No idea.")]
    outcomes.append(outcome("\\boxed{6}", "eos", Observation([], "\\boxed{5}", "python", "failed")))
    records = [
        found.episode.record() | {"prediction": final_answer(found.episode, "math"), "score": found.score}
        for found in outcomes
    ]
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


def test_drafts_save_passes_merging_saves_kv_positions_and_a_timed_batch_counts_as_one_sequence(
    cli, lookahead, eight, tmp_path
):
    options = ["--model", lookahead, "--data", eight, "--budget", 80, "--python.sandbox", "monty"]
    evaluate(cli, tmp_path / "a", *options, "--timed", 2, "--method", "text,verified,hybrid")
    summary, episodes, _ = evaluate(cli, tmp_path / "a", *options, "--timed", 2, "--confidence", 1)
    text, verified, merged, unmerged = summary["results"]
    assert text["forward_passes"] == text["kv_positions"] == verified["kv_positions"] > verified["forward_passes"]
    assert merged["kv_positions"] < unmerged["kv_positions"] and unmerged["confidence"] == 1
    assert [record["index"] for record in episodes[:8] if "seconds" in record] == [0, 1]
    assert text["seconds"] == pytest.approx(episodes[0]["seconds"] + episodes[1]["seconds"], abs=1e-3)
    alone, *_ = evaluate(cli, tmp_path / "b", *options, "--method", "verified", "--timed", 8)
    assert alone["results"][0]["forward_passes"] == verified["forward_passes"]
    assert "--confidence needs" in cli(
        "eval", "--task", "math", *options, "--method", "text", "--confidence", 1, ok=False
    )


def test_work_that_the_sandbox_cannot_do_is_refused_and_not_scored(cli, trained, eight, tmp_path):
    sandbox = ["--python.sandbox", "monty", "--python.requires", "[sympy]"]
    error = cli("eval", "--model", trained, "--task", "math", "--data", eight, "--out", tmp_path, *sandbox, ok=False)
    assert "'sympy'" in error and not (tmp_path / "summary.json").exists()


def test_intervals_are_wilsons():
    assert ci95([1] * 81 + [0] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert ci95([0] * 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    for right, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations([1] * right + [0] * (6 - right), k))
        assert pass_at(k, 6, right) == pytest.approx(sum(map(any, subsets)) / len(subsets))


@pytest.fixture
def generated(monkeypatch):
    """Record the seeds of the episodes that are generated. Set `stop_after` to have Ctrl-C pressed."""
    seen = SimpleNamespace(seeds=[], stop_after=None)

    def watched(engine, tools, method, task, seeds, *more):
        for index, episode in attempt(engine, tools, method, task, seeds, *more):
            if len(seen.seeds) == seen.stop_after:
                raise KeyboardInterrupt
            seen.seeds.append(seeds[index])
            yield index, episode

    monkeypatch.setattr("eval.runner.worker.attempt", watched)
    return seen


SAMPLED = ["--budget", 60, "--temperature", 1.5]


def test_samples_give_avg_and_pass_at_k_and_a_price_gives_a_cost(cli, trained, eight, tmp_path):
    options = ["--model", trained, "--data", eight, "--max-samples", 4, "--samples", 4]
    assert "needs a --temperature" in cli("eval", "--task", "math", *options, ok=False)
    summary, episodes, printed = evaluate(cli, tmp_path, *options, *SAMPLED, "--price", 3600)
    (result,) = summary["results"]
    assert [(row["index"], row["sample"]) for row in episodes] == list(itertools.product(range(4), repeat=2))
    scores = [[row["score"] for row in episodes if row["index"] == index] for index in range(4)]
    assert (result["n"], result["samples"], result["accuracy"]) == (4, 4, sum(map(sum, scores)) / 16)
    assert result["pass_at"]["1"] == result["accuracy"] < result["pass_at"]["4"] == sum(map(any, scores)) / 4
    assert result["cost"] == pytest.approx(result["seconds"], abs=0.01) and result["seconds"] > 0
    assert "avg@4" in printed and (tmp_path / "results.md").read_text() in printed


def test_an_interrupted_evaluation_resumes_without_redoing_work(cli, trained, eight, tmp_path, generated):
    options = ["--model", trained, "--data", eight, *SAMPLED, "--samples", 2, "--max-samples", 4]
    _, whole, _ = evaluate(cli, tmp_path / "whole", *options)
    all_seeds, generated.seeds, generated.stop_after = generated.seeds, [], 3
    with pytest.raises(SystemExit, match="130"):
        main(["eval", "--task", "math", "--out", str(tmp_path / "cut"), *map(str, options)])
    with (tmp_path / "cut" / "episodes.jsonl").open("a") as file:
        file.write('{"model": "cut sho')
    before = json.loads((tmp_path / "cut" / "progress.json").read_text())["runs"][0]["seconds"]
    generated.stop_after = None
    summary, resumed, _ = evaluate(cli, tmp_path / "cut", *options, "--engine.max-batch", 2)
    assert resumed == whole and sorted(generated.seeds) == sorted(all_seeds) and len(set(all_seeds)) == 8
    assert summary["results"][0]["seconds"] > before > 0
    assert evaluate(cli, tmp_path / "cut", *options)[0]["results"] == summary["results"] and len(generated.seeds) == 8


def test_a_second_evaluation_adds_to_the_first_or_is_refused(cli, trained, eight, tmp_path, generated):
    model, out = shutil.copytree(trained, tmp_path / "model"), tmp_path / "out"
    options = ["--model", model, "--data", eight, "--budget", 60]
    evaluate(cli, out, *options, "--max-samples", 2)
    evaluate(cli, out, *options, "--max-samples", 2, "--method", "text")
    summary, episodes, _ = evaluate(cli, out, *options, "--max-samples", 3)
    assert [(row["method"], row["n"]) for row in summary["results"]] == [("hybrid", 3), ("text", 2)]
    assert len(episodes) == len(generated.seeds) == 5

    def refusal(*changes):
        return cli("eval", "--task", "math", "--out", out, *options, *changes, ok=False)

    files = {path: path.read_bytes() for path in out.iterdir()}
    assert "another budget (60, now 70)" in refusal("--budget", 70)
    assert "more problems or samples" in refusal("--max-samples", 1)
    assert "problem 2 differs" in refusal("--data", write_rows(tmp_path / "b.jsonl", [EIGHT[0], *EIGHT[2:]]))
    with locked(out, "evaluating"):
        assert "another process" in refusal()
    shutil.copy(trained.parent / "stages" / "format_activation" / "model.safetensors", model)
    assert "another fingerprint" in refusal()
    assert "no such folder" in refusal("--overwrite", "--model", tmp_path / "absent")
    assert files == {path: path.read_bytes() for path in out.iterdir()}
    summary, episodes, _ = evaluate(cli, out, *options, "--max-samples", 1, "--overwrite")
    assert len(summary["results"]) == len(episodes) == 1
    (out / "progress.json").unlink()
    assert "no progress.json to resume from" in refusal()


def test_episodes_in_which_a_tool_broke_can_be_tried_again(cli, trained, eight, tmp_path, monkeypatch, generated):
    options = ["--model", trained, "--data", eight, "--budget", 60, "--max-samples", 3]
    with monkeypatch.context() as outage:
        run = PythonTool.__call__
        outage.setattr(PythonTool, "__call__", lambda self, code: 1 / 0 if "3+4" in code else run(self, code))
        evaluate(cli, tmp_path, *options)
    assert evaluate(cli, tmp_path, *options)[0]["results"][0]["tool_failures"] == 1
    summary, episodes, _ = evaluate(cli, tmp_path, *options, "--retry-failed")
    assert (summary["results"][0]["tool_failures"], len(episodes), generated.seeds[3:]) == (0, 3, [1])


def test_an_evaluation_is_refused_once_its_tool_has_been_edited(cli, trained, eight, tmp_path):
    (tool := tmp_path / "tool.py").write_text('def add(a: int) -> int:\n    """Add."""\n    return 0\n')
    options = ["--model", trained, "--data", eight, "--budget", 5, "--max-samples", 1]
    options += ["--plugins.functions", f"{tool}:add"]
    evaluate(cli, tmp_path / "out", *options)
    tool.write_text(tool.read_text().replace("return 0", "return a"))
    assert "tool.py changed" in cli("eval", "--task", "math", "--out", tmp_path / "out", *options, ok=False)


def test_an_episode_that_could_not_be_scored_raises_no_mean_and_leaves_no_comparison():
    episode = Episode([Prompt([], "Q"), Text([], "5")], "eos").record() | {"prediction": "5", "answer": "5"}

    def run(*changes):
        return {
            index: episode | {"index": index, "id": index, "scorer": "reward"} | own
            for index, own in enumerate(changes)
        }

    worked, broke = run({"score": -1}, {"score": -1}), run({"score": -1}, {"score": 0, "environment_failure": "x"})
    assert summarise([*broke.values()])["accuracy"] == -1
    runs = [worked, run({"score": 1}, {"score": None})]
    (pair,) = compare_runs((Label(str(index), "task", "text"), own) for index, own in enumerate(runs))
    assert (pair["n"], pair["change"]) == (2, 1.5)


@pytest.mark.parametrize(
    ("template", "method", "ending"),
    [
        (CHATML, "concise", "Q\nBox it.\nBe concise.<|im_end|>\n<|im_start|>assistant\n"),
        (CHATML, "no_thought", "with no explanation.<|im_end|>\n<|im_start|>assistant\n"),
        (REWRITING, "no_thought", "Q\nBox it.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"),
    ],
)
def test_the_cheap_rivals_change_only_the_end_of_the_prompt(tmp_path, template, method, ending):
    folder = make_base(tmp_path, template=template, spare_rows=2)
    if template == REWRITING:
        (tokenizer := make_tokenizer(template)).add_tokens(["<think>", "</think>"])
        tokenizer.save_pretrained(folder)
    model, task = load_model(folder), Task("math", "math", [Problem("0", "Q", ("1",))], "Box it.")
    ((_, episode),) = attempt(make_engine(model), ToolEnvironment(), method, task, [0], Generation(budget=1))
    prompt = episode.segments[0]
    assert model.renderer.tokenizer.decode(prompt.ids).endswith(ending) and not prompt.opens_think


def test_an_explicit_draft_is_used_and_labelled_or_else_refused(cli, lookahead, trained, eight, tmp_path):
    options = ["--data", eight, "--budget", 80, "--max-samples", 2, "--tools", "none"]
    drafter = lookahead.parent / "stages" / "hybridlink_activation"
    summary, *_ = evaluate(cli, tmp_path / "a", "--model", f"{drafter},{lookahead}", "--draft", "none", *options)
    assert [(row["method"], row["forward_passes"] == row["kv_positions"]) for row in summary["results"]] == [
        ("text", True),
        ("hybrid", True),
    ]
    both = ["--model", lookahead, "--draft", "link", *options, "--method"]
    text, hybrid = evaluate(cli, tmp_path / "b", *both, "text,hybrid")[0]["results"]
    assert text["forward_passes"] == text["kv_positions"] and hybrid["forward_passes"] < hybrid["kv_positions"]
    assert "--draft link would be ignored" in cli("eval", "--task", "math", *both, "text", ok=False)
    error = cli("eval", "--task", "math", "--model", f"{lookahead},{trained}", "--draft", "link", *options, ok=False)
    assert "use --draft ngram" in error


def test_a_runs_folder_says_its_checkpoint_and_template_arguments_reach_the_prompt(
    cli, trained, eight, tmp_path, logged
):
    shutil.copytree(trained, tmp_path / "run" / "final")
    options = ["--model", tmp_path / "run", "--data", eight, "--max-samples", 2, "--budget", 20, "--tools", "none"]
    options += ["--chat-template-kwargs", "{enable_thinking: false}"]
    _, episodes, _ = evaluate(cli, tmp_path / "out", *options)
    assert logged.text.count(str(tmp_path / "run" / "final")) == 1
    assert not any("<think>" in record["output"] or record["latent_steps"] for record in episodes)
    assert "thought latently on 0 problems" in cli("audit", "--task", "math", *options, ok=False)


def test_columns_can_be_mapped(cli, trained, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"ask": EIGHT[0]["question"], "answer": "no", "key": {"sum": 3}}])
    assert "100.0%" in cli(
        "eval", "--model", trained, "--task", "math", "--data", data, "--columns", "question=ask,answer=key.sum"
    )


def test_runs_are_compared_on_the_problems_that_they_share(cli, trained, eight, tmp_path):
    options = ["--model", trained, "--data", eight]
    evaluate(cli, tmp_path / "cut", *options, "--budget", 16, "--max-samples", 6)
    assert "no two runs" in cli("compare", tmp_path / "cut", ok=False)
    _, episodes, _ = evaluate(cli, tmp_path / "whole", *options)
    found = json.loads(cli("compare", tmp_path / "cut", tmp_path / "whole", "--json"))
    assert {"n": 6, "change": 1, "better": 6, "worse": 0}.items() <= found.items() and found["change_ci95"][0] > 0
    assert found["forward_passes_change"] == pytest.approx(sum(row["forward_passes"] for row in episodes[:6]) / 6 - 16)
    assert "-100.0 (" in cli("compare", tmp_path / "whole", tmp_path / "cut")


@pytest.mark.slow
def test_ray_workers_give_the_episodes_of_one_process(cli, trained, eight, tmp_path, local_ray):
    options = ["--model", trained, "--data", eight, *SAMPLED, "--method", "hybrid,text"]
    _, alone, _ = evaluate(cli, tmp_path / "alone", *options, "--max-samples", 7)
    evaluate(cli, tmp_path / "shared", *options, "--max-samples", 2)
    summary, shared, _ = evaluate(cli, tmp_path / "shared", *options, "--max-samples", 7, "--workers", 2)
    result = summary["results"][0]
    assert shared == alone and result["seconds"] < result["device_seconds"] < 2 * result["seconds"]


@pytest.mark.slow
@needs_vllm
def test_vllm_gives_the_episodes_of_the_hf_back_end_for_one_model_after_another(cli, trained, eight, tmp_path):
    backend = "vllm_native"
    options = ["--model", f"{trained},{trained.parent}", "--data", eight, "--budget", 60, "--max-samples", 2]
    _, expected, _ = evaluate(cli, tmp_path / "hf", *options)
    hybridlink("eval", "--task", "math", *options, "--backend", backend, "--out", tmp_path / "vllm", env=CPU_BUILD)
    assert read_lines(tmp_path / "vllm" / "episodes.jsonl") == expected
    assert json.loads((tmp_path / "vllm" / "summary.json").read_text())["settings"]["backend"] == backend
