"""The problems that are derived from GSM8K's calculator notes, and the comparison on them."""

import argparse
import dataclasses
import json
import random
import re
from fractions import Fraction

import pytest

from benchmarks.renumbered import compare
from benchmarks.renumbered.data import FORMS, read_templates, write_data
from benchmarks.renumbered.templates import template_of
from hybridlink.data.io.readers import read_rows
from hybridlink.errors import InputError
from tests.support.sft import settings
from tests.support.tiny import ROOT, SHARED, read_lines, write_rows

QUESTION = "Al has 1,200 {eggs}, sells half and eats 30. How many are left?"
SOLUTION = "<<1200/2=600>>600 and <<600-30=570>>570\n#### 570"
HELD_OUT = ("new-numbers", "new-wording", "validation")
needs_gsm8k = pytest.mark.skipif(not (SHARED / "gsm8k").exists(), reason="no GSM8K")


def test_the_questions_numbers_become_slots_and_implied_ones_stay():
    template = template_of("a", QUESTION, SOLUTION)
    assert template.fill(["50", "7"]) == {
        "question": "Al has 50 {eggs}, sells half and eats 7. How many are left?",
        "steps": ["50/2=25", "25-7=18"],
        "answer": "18",
        "template": "a",
    }
    assert [template.fill(*bad) for bad in ([["51", "7"]], [["50", "25"]], [["50", "7"], 20])] == [None] * 3


@pytest.mark.parametrize(
    ("question", "solution"),
    [
        (QUESTION.replace("half", "some"), SOLUTION),
        (f"{QUESTION} He is 40.", SOLUTION),
        (QUESTION.replace("30", "600"), "<<1200/2=600>> <<600*600=360000>>\n#### 360000"),
        (QUESTION, SOLUTION.replace("#### 570", "#### 571")),
        (QUESTION, SOLUTION.replace("600-30", "600+30")),
        (QUESTION, SOLUTION.replace("600-30", "__import__('os')")),
    ],
    ids=["unexplained constant", "unused number", "two meanings", "step without a note", "wrong note", "code"],
)
def test_a_solution_whose_program_is_in_doubt_is_left_out(question, solution):
    assert template_of("a", question, solution) is None


def test_tests_share_no_question_with_training_and_new_wording_no_template(tmp_path):
    rows = [
        {
            "question": f"{' '.join(letter * count for count in range(2, 9))} 40, half, 3?",
            "answer": "<<40/2=20>> <<20-3=17>>\n#### 17",
        }
        for letter in "bcdf"
    ]
    source, test = write_rows(tmp_path / "train.jsonl", rows), write_rows(tmp_path / "test.jsonl", rows[:1])

    def write(name, count):
        options = ["--test-count=20", f"--count={count}", f"--exclude={test}", f"--out={tmp_path / name}"]
        write_data(argparse.ArgumentParser(), [str(source), *options])
        return [read_lines(tmp_path / name / f"{file}.jsonl") for file in (*HELD_OUT, *FORMS)]

    numbers, wording, validation, *training = first = write("a", 60)
    questions = {row["question"] for row in numbers + wording + validation + training[0]}
    assert first == write("b", 60) and len(questions) == 104
    seen, unseen = ({row["template"] for row in own} for own in (training[0], wording))
    assert seen == {row["template"] for row in numbers} and seen ^ unseen == {"gsm8k-1", "gsm8k-2", "gsm8k-3"}
    (one, two), answer = training[0][0]["steps"], training[0][0]["answer"]
    thoughts = [f"<latent>{one};{two}</latent>", one.partition("=")[2], ""]
    assert [own[0]["rounds"] for own in training] == [[{"assistant": f"<think>{t}</think>{answer}"}] for t in thoughts]
    with pytest.raises(InputError, match="of the 9999 asked for"):
        write("c", 9999)
    assert not (tmp_path / "c").exists()


def test_few_templates_are_short_ones_that_the_tests_cannot_use_up(tmp_path):
    def row(letter, words, number):
        question = f"{' '.join(letter * count for count in range(2, words))} {number}, half, 3?"
        return {"question": question, "answer": f"<<{number}/2={number // 2}>> <<{number // 2}-3={number // 2 - 3}>>"}

    rows = [*(row(letter, 9, 8) for letter in "bcdfg"), *(row(letter, 9, 400) for letter in "hj"), row("k", 20, 400)]
    rows = [one | {"answer": f"{one['answer']}\n#### {one['answer'].rpartition('=')[2][:-2]}"} for one in rows]
    options = [str(write_rows(tmp_path / "train.jsonl", rows)), "--templates=1", "--max-words=10", "--test-count=5"]
    for seed in range(4):
        write_data(argparse.ArgumentParser(), [*options, "--count=90", f"--seed={seed}", f"--out={tmp_path}/{seed}"])
        (used,) = {one["template"] for one in read_lines(tmp_path / str(seed) / "none.jsonl")}
        assert used in ("gsm8k-5", "gsm8k-6")


@needs_gsm8k
def test_real_templates_give_their_own_answers_back_and_exact_new_ones():
    file, rng = str(SHARED / "gsm8k" / "train.jsonl.gz"), random.Random(0)
    answers = [str(row.first("answer")).rpartition("#### ")[2].replace(",", "") for row in read_rows(file)]
    templates = read_templates(file)
    assert len(templates) > 2000
    for template in templates[::5]:
        original = template.fill([*template.numbers])
        assert original is None or original["answer"] == answers[int(template.id.removeprefix("gsm8k-"))]
        for step in (template.draw(rng) or {"steps": []})["steps"]:
            assert eval(re.sub(r"[\d.]+", r"Fraction('\g<0>')", step).replace("=", "=="), {"Fraction": Fraction}), step


def test_recipes_are_scaled_to_one_cost(base, eight, tmp_path):
    costs, epochs = [], []
    for changes in ({"text_only": True}, {"tokens_per_thought": 3, "densities": [2], "chunking": "surprisal"}):
        config = compare.at_cost(settings(base, eight, tmp_path, **changes), 50_000)
        costs.append(sum(compare.positions(config)))
        epochs.append(config.stages.format_activation.epochs)
    assert costs == pytest.approx([50_000] * 2, rel=0.02) and epochs[0] > 1.7 * epochs[1]


def test_states_that_the_link_alone_trains_on_cost_a_third_and_only_once(base, eight, tmp_path):
    def stages(epochs):
        return {"stages": {"hybridlink_activation": {"epochs": epochs}, "self_conditioned": {"epochs": 0}}}

    once, often = (compare.at_cost(settings(base, eight, tmp_path, **stages(epochs)), 50_000) for epochs in (1, 30))
    assert compare.positions(often) == pytest.approx(compare.positions(once), rel=0.02)
    assert often.stages.hybridlink_activation.epochs == 30
    one_epoch = compare.positions(once)[0] / once.stages.format_activation.epochs
    assert 0 < compare.positions(once)[1] < one_epoch / 3


@pytest.mark.slow
@needs_gsm8k
@pytest.mark.parametrize(("size", "density", "options"), [("gpu", 4, ["--densities=4"]), ("cpu", 1, [])])
def test_the_whole_comparison_at_toy_size(base, tmp_path, monkeypatch, capsys, size, density, options):
    monkeypatch.chdir(ROOT)
    data = "--count 40 --test-count 4 --templates 4 --max-steps 2"
    toy = dataclasses.replace(compare.SIZES[size], positions=60_000, batch_size=4, data=data)
    monkeypatch.setitem(compare.SIZES, size, toy)
    command = [str(SHARED), f"--size={size}", f"--out={tmp_path}", "--max-samples=4", f"--model={base}", *options]
    command += ["--stages.format_activation.lr=4e-4"]  # a random model has to learn to open a span
    compare.compare(argparse.ArgumentParser(), command)
    names = [line.split("|")[1].strip() for line in (tmp_path / "frontier.md").read_text().splitlines()[2:]]
    assert names == ["text", "terse text", "no thought", f"density {density}"]
    assert json.loads((tmp_path / "costs.json").read_text()) == pytest.approx(
        dict.fromkeys(compare.WAYS, 60_000), rel=0.05
    )
    assert "Do they beat pause tokens?" in (tmp_path / "new-numbers" / "report.html").read_text()
    assert "Text against no thought" in capsys.readouterr().out and (tmp_path / "gsm8k" / "report.html").exists()
