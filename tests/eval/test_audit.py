"""These tests cover what `hybridlink audit` puts in a span's place, what follows from it, and the verdicts."""

import dataclasses
import json

import pytest
import torch

from eval.interpret.api import audit as audit_in_python
from eval.interpret.audit import INTERVENTIONS, Interventions, Place, compare, verdicts
from eval.interpret.chain_lengths import by_length, stated_lengths
from eval.runner.in_memory import Runner
from eval.statistics import paired_ci95
from eval.tasks.task import load_task
from hybridlink.config.generation import Rules, Sampling
from hybridlink.episode import Thought
from hybridlink.model.checkpoint import load_model
from hybridlink.model.layout import Slot
from hybridlink.training.sft.config import SFTConfig
from rollout.envs.base import ToolEnvironment
from rollout.episode import generate, make_request
from rollout.loading import make_engine
from rollout.options import Generation
from tests.support.sft import settings
from tests.support.tiny import EIGHT, Adder, restless, write_rows
from train_sft import train


@pytest.mark.parametrize("length", [0, 2, 7])
def test_all_that_follows_a_replaced_span_is_generated_from_the_replacement(model, length):
    replacement = torch.randn(length, 32, generator=torch.manual_seed(0))
    seen = []

    def rewrite(agent, latents):
        seen.append(latents)
        return replacement

    rules = Rules(budget=40, span={"min_steps": 3, "max_steps": 4})
    plain = make_request(restless(model), "Q", rules, Sampling(temperature=1), 1)
    episode, intact = generate(make_engine(model), [dataclasses.replace(plain, rewrite=rewrite), plain])
    closed = [thought for thought in episode.of_type(Thought) if thought.closed]
    assert len(closed) == len(seen) > 1 and {thought.steps for thought in closed} == {length}
    assert_close = lambda *pair: torch.testing.assert_close(*pair, atol=1e-4, rtol=0)  # noqa: E731
    assert_close(seen[0], next(intact.of_type(Thought)).latents)
    layout = model.lay_out([episode])
    assert_close(model.replay(layout, 1), torch.tensor(episode.logprobs))
    hidden = model.hidden(model.embed(layout.ids, layout.latents), layout.lengths)
    assert_close(model.think(hidden[layout.where(Slot.EXIT)[1] - length - 1]), seen[1][0])


def test_each_intervention_does_what_its_name_says(dense, eight):
    model = load_model(dense)
    task = load_task("math", str(eight), None)
    intact = Runner(task, Generation(), ToolEnvironment([Adder()])).run(make_engine(model))
    spans = [[thought.latents for thought in outcome.episode.of_type(Thought)] for outcome in intact]
    interventions, own = Interventions(model, intact, seed=0), spans[7][0]
    new = {name: interventions.rewrite(name, 7)("", own) for name in INTERVENTIONS}
    assert len(new["removed"]) == 0 and torch.equal(new["shuffled"], own.flip(0))
    assert torch.equal(new["mean"], own.mean(0).repeat(2, 1)) and torch.equal(new["swapped"], spans[0][0])
    table = model.embedder.table.weight[: model.renderer.size]
    assert torch.equal(new["nearest"], table[torch.cosine_similarity(own[:, None], table, dim=-1).argmax(1)])
    assert torch.equal(new["reading"], model.embed_chunks([*map(model.renderer.encode, (" add 8", " plus 2"))]))
    noise, real = (
        interventions.noise(Place(0, "", 0), torch.zeros(4000, 64)),
        torch.cat([span for own in spans for span in own]),
    )
    torch.testing.assert_close(
        torch.std_mean(noise, 0), torch.std_mean(real, 0), atol=0.1 * real.std(0).max().item(), rtol=0
    )


@pytest.mark.parametrize(
    ("n", "intact", "swapped", "removed", "reading", "expected"),
    [
        (200, 200, 30, 30, 198, ("yes", "yes", "yes")),
        (200, 200, 30, 200, 120, ("yes", "no", "no")),
        (200, 200, 199, 200, 200, ("no", "no", "unclear")),
        (8, 8, 7, 8, 8, ("unclear", "unclear", "unclear")),
        (200, 0, 0, 0, 0, ("unclear", "unclear", "unclear")),
    ],
)
def test_verdicts(n, intact, swapped, removed, reading, expected):
    right = {"intact": intact, "swapped": swapped, "removed": removed, "reading": reading}
    scores = {name: [1] * count + [0] * (n - count) for name, count in right.items()}
    assert tuple(verdicts({name: compare(own, scores["intact"]) for name, own in scores.items()}).values()) == expected


def test_a_loss_counts_even_if_all_rewards_are_negative():
    scores = {"intact": [-1, -2] * 20, "swapped": [-5, -4] * 20}
    assert verdicts({name: compare(arm, scores["intact"]) for name, arm in scores.items()}) == {"used": "yes"}


def test_the_paired_interval_is_agresti_and_mins():
    first, second = [1] * 7 + [0] + [1] * 13, [0] * 7 + [1] + [1] * 13
    centre, spread = 6 / 23, 1.96 * (9 - 36 / 23) ** 0.5 / 23
    assert paired_ci95(first, second) == pytest.approx((centre - spread, centre + spread), abs=1e-4)


def test_the_command(cli, base, dense, eight, tmp_path):
    options = ["--task", "math", "--data", eight, "--budget", 80, "--out", tmp_path]
    printed = cli("audit", "--model", dense, *options)
    audit = json.loads((tmp_path / "audit.json").read_text())
    assert [*audit["results"]] == ["intact", *INTERVENTIONS] and (audit["n"], audit["with_thoughts"]) == (8, 8)
    assert audit["results"]["intact"]["accuracy"] == audit["results"]["reading"]["accuracy"] == 1
    assert audit["results"]["removed"]["accuracy"] < 1 and "Are the thoughts used?" in printed
    printed = str(audit_in_python(dense, "math", data=EIGHT, budget=80, swap_only=True, out=tmp_path))
    short = json.loads((tmp_path / "audit.json").read_text())
    assert short["results"] == {name: audit["results"][name] for name in ("intact", "swapped")}
    assert short["verdicts"] == {"used": audit["verdicts"]["used"]} and "needed" not in printed
    assert "no trained HybridLink" in cli("audit", "--model", base, *options, ok=False)
    assert "thought latently on 0 problems" in cli("audit", "--model", dense, *options, "--budget", 1, ok=False)


def test_the_pause_control_is_run_on_the_same_problems_and_all_is_split_by_chain_length(
    cli, base, dense, eight, tmp_path
):
    stages = {"format_activation": {"epochs": 0}, "hybridlink_activation": {"epochs": 1, "lr": 1e-4}}
    train(settings(base, eight, control := tmp_path / "pause", pause_tokens=True, stages=stages))
    rows = [row | {"steps": 2} for row in EIGHT[:6]] + [row | {"steps": [1, 2, 3], "answer": "99"} for row in EIGHT[6:]]
    command = ["audit", "--model", dense, "--task", "math", "--data", write_rows(tmp_path / "rows.jsonl", rows)]
    command += ["--budget", 60, "--python.sandbox", "monty", "--out", tmp_path, "--control"]
    assert "not a pause control" in cli(*command, dense, ok=False)
    assert "Do they beat pause tokens? Yes." in cli(*command, control)
    audit = json.loads((tmp_path / "audit.json").read_text())
    assert audit["results"]["pause control"]["change"] == -0.75
    assert [
        (group["lengths"], group["n"], group["accuracy"]["intact"], group["accuracy"]["pause control"])
        for group in audit["by_chain_length"]["groups"]
    ] == [([2, 2], 6, 1, 0), ([3, 3], 2, 0, 0)]


def test_chain_lengths_come_from_the_data_and_rare_ones_are_joined(tmp_path, eight):
    rows = [{"question": "Q", "answer": "<<1+1=2>>2 " * count + "\n#### 2"} for count in (3, 0, 1)]
    assert stated_lengths(load_task("gsm8k", str(write_rows(tmp_path / "a.jsonl", rows)), 2)) == [3, 0]
    assert stated_lengths(load_task("math", str(eight), None)) is None
    lengths = [9, *[2] * 15, 1, 3, 3, 4]
    groups = by_length(lengths, {"intact": [length < 4 for length in lengths]})
    found = [(group["lengths"], group["n"], group["accuracy"]["intact"]) for group in groups]
    assert found == [([1, 2], 16, 1), ([3, 3], 2, 1), ([4, 9], 2, 0)]


@pytest.mark.slow
def test_swapping_merged_thoughts_destroys_the_answer_and_inspect_shows_their_exact_tokens(cli, base, tmp_path):
    """Each question is mostly thought to be its own digit, and the answer always repeats the thought."""

    def row(asked, thought):
        reply = (
            f"<think><latent>check it again {thought} then done</latent></think><answer>\\boxed{{{thought}}}</answer>"
        )
        return {"question": f"What is {asked}?", "rounds": [{"assistant": reply}], "answer": str(asked)}

    rows = [row(asked, thought) for asked in range(4) for thought in [asked, asked, *range(4)]]
    stages = {
        "format_activation": {"epochs": 150, "lr": 6e-3},
        "hybridlink_activation": {"epochs": 20, "lr": 6e-3},
        "self_conditioned": {"epochs": 60, "lr": 2e-3},
    }
    sizes = {"batch_size": 24, "micro_batch_size": 24, "lookahead": {"width": 64, "layers": 1}, "save_every": 1000}
    data = write_rows(tmp_path / "rows.jsonl", rows)
    train(SFTConfig(model=str(base), data=str(data), output=tmp_path / "run", link="lookahead", stages=stages, **sizes))
    questions = write_rows(tmp_path / "questions.jsonl", rows[::6] * 3)
    options = ["--model", tmp_path / "run", "--task", "math", "--data", questions, "--budget", 40]
    assert "their reading is exact" in cli("audit", *options, "--out", tmp_path)
    audit = json.loads((tmp_path / "audit.json").read_text())
    assert [audit["results"][name]["accuracy"] for name in ("intact", "swapped")] == [1, 0]
    assert audit["verdicts"]["used"] == "yes" and "reading" not in audit["results"]
    steps = cli("inspect", *options, "--max-samples", 1).partition("merged, exactly: ")[2].partition("\n")[0]
    chunks = steps[1:-1].split("' '")
    assert "".join(chunks) == "check it again 0 then done" and len(chunks) < 5
