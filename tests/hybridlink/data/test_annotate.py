import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from hybridlink.config.generation import Span
from hybridlink.data.annotate import measure_entropy
from hybridlink.data.io.rows import make_row
from hybridlink.data.steps import Outline
from hybridlink.data.trajectories import parse_trajectory
from hybridlink.model.checkpoint import load_model
from tests.support.mock_judge import mock_judge
from tests.support.tiny import read_lines, write_rows

STEPS = ["Al has 6 bags.", " Each holds 7.", " Wait, is it 8?", " No, it is 7 each.", " So multiply."]
CALL = "<python># One. Two. Three.\n6*7</python>"
ROUNDS = [  # The first call comes inside its think block, where it could be taken for steps.
    {"assistant": f"<think>{''.join(STEPS)}{CALL}", "tool_result": "<result>42</result>"},
    {"assistant": "<think>It gave 42.\nDone.</think><answer>First. Second. \\boxed{42}</answer>"},
]
ROW = {"id": "x", "question": "How many?", "rounds": ROUNDS, "answer": "42"}


def outline(row):
    return Outline(parse_trajectory(make_row(row, "here")))


def spans(record):
    return [span for step in record["rounds"] for span in re.findall("(?s)<latent>(.*?)</latent>", step["assistant"])]


@pytest.fixture
def annotate(cli, base, tmp_path):
    def run(*options, rows=(ROW,), ok=True):
        files = [write_rows(tmp_path / "in.jsonl", rows), "--out", tmp_path / "out.jsonl"]
        message = cli("data", "annotate", *files, "--model", base, "--overwrite", *options, ok=ok)
        return read_lines(tmp_path / "out.jsonl") if ok else message

    return run


def test_entropy_is_the_models_own_over_each_steps_tokens(base):
    model, steps = load_model(base), outline(ROW)
    assert measure_entropy(steps, model, 512)
    encode = model.renderer.encode
    before = model.renderer.prompt("How many?", None).ids + encode("<think>") + encode(STEPS[0])
    plain = AutoModelForCausalLM.from_pretrained(base)
    logits = plain(torch.tensor([before + encode(STEPS[1])])).logits[0, len(before) - 1 : -1]
    expected = torch.distributions.Categorical(logits=logits[:, : model.renderer.size]).entropy().mean().item()
    assert steps.steps[1].entropy == pytest.approx(expected, abs=2e-5)
    assert steps.steps[0].entropy != pytest.approx(expected, abs=2e-5)


def test_decisions_calls_and_answers_stay_in_text(annotate, base):
    (record,) = annotate("--share", 1)
    assert spans(record) == [STEPS[0] + STEPS[1], STEPS[3], "It gave 42.\n"]
    assert json.loads(re.sub("</?latent>", "", json.dumps(record))).items() >= ROW.items()
    assert record["span_labels"].items() >= {"source": "model-labelled", "entropy_model": base.name}.items()


def test_the_most_predictable_steps_become_latent(annotate, base):
    steps = outline(ROW)
    measure_entropy(steps, load_model(base), 512)
    routine = [step for step in steps.steps if not step.decides]
    lowest = sorted(routine, key=lambda step: step.entropy)[:2]
    (record,) = annotate("--share", 0.5)
    assert "".join(spans(record)) == "".join(step.text for step in routine if step in lowest)
    assert annotate("--threshold", record["span_labels"]["threshold"]) == [record]


def test_spans_keep_within_their_bounds():
    steps = outline(ROW)
    for step in steps.steps:
        step.latent = not step.decides
    steps.fit(Span(min_steps=13, max_steps=20), len)
    assert spans(steps.marked().record()) == [STEPS[0], STEPS[3]]


def test_a_judge_returns_steps_to_text(annotate, monkeypatch, tmp_path):
    monkeypatch.setenv("JUDGE_API_KEY", "sesame")
    rows = [ROW, ROW | {"question": "Garbled?"}]
    with mock_judge(lambda prompt: "Who knows" if "Garbled?" in prompt else "Keep these: [2, 6]") as server:
        judged, unjudged = annotate("--share", 1, "--judge.url", server.url, "--judge.model", "wise", rows=rows)
    assert (spans(judged), judged["span_labels"]["judge"]) == ([STEPS[0], STEPS[3]], "wise")
    assert (len(spans(unjudged)), unjudged["span_labels"]["judge"]) == (3, None)
    with mock_judge(lambda _: "Who knows") as server:
        error = annotate("--share", 1, "--judge.url", server.url, "--judge.model", "wise", rows=rows * 6, ok=False)
    assert "rows in a row" in error
    assert "[2] Each holds 7.\n" in server.requests[-1]["messages"][0]["content"]
    assert server.requests[-1]["key"] == "Bearer sesame" and "sesame" not in (tmp_path / "out.jsonl").read_text()


def test_bad_input_is_refused_and_writes_nothing(annotate, tmp_path):
    with mock_judge(lambda _: 401) as server:
        assert "401" in annotate("--judge.url", server.url, "--judge.model", "wise", ok=False)
    assert "both --judge.url and" in annotate("--judge.model", "wise", ok=False)
    assert "over 10 tokens" in annotate("--max-length", 10, ok=False)
    assert "no step became latent" in annotate("--threshold", 0, ok=False)
    assert "--share must be" in annotate("--share", 50, ok=False)
    assert "line 1: not a trajectory" in annotate(rows=[{"question": "Q", "answer": 1}], ok=False)
    assert not (tmp_path / "out.jsonl").exists()


PARTS = ["One. ", "Mr. A. B. Lee", "\n", " ", "1. ", "2.5", "Wait!", "<think>", "<latent>x y</latent>", "<python>"]


@given(st.lists(st.sampled_from(PARTS), max_size=10).map("".join), st.sampled_from(["</think>", ""]), st.randoms())
def test_any_choice_of_steps_gives_a_valid_trajectory_with_the_same_text(thought, closing, random):
    text = f"<think>{thought}{closing}<python>A. B</python>"
    steps = outline(ROW | {"rounds": [ROUNDS[0] | {"assistant": text}, ROUNDS[1]]})
    for step in steps.steps:
        step.latent = random.random() < 0.7
    trajectory = parse_trajectory(make_row(steps.marked().record(), "here"))
    first = next(trajectory.rounds())
    assert re.sub("</?latent>", "", first.assistant) == re.sub("</?latent>", "", text)
    assert first.call.argument == "A. B" and not trajectory.has_empty_span
