"""Each small input in `shared/cases` gives its right result."""

import json

import pytest

from hybridlink.data.sources import Source
from tests.support.tiny import SHARED

CASES = SHARED.parent / "cases"
pytestmark = pytest.mark.skipif(not CASES.exists(), reason="needs shared/cases")
NO_THOUGHT = "<think>\n</think>"


def span(text):
    return f"<think>\n<latent>{text}</latent>\n</think>"


def call(name, result, before="", **arguments):
    written = json.dumps({"name": name, "arguments": arguments})
    return {"assistant": f"{before}<tool>{written}</tool>", "tool_result": f"<result>{result}</result>"}


def answer(text, before=""):
    return {"assistant": f"{before}<answer>{text}</answer>"}


CONVERTED = {
    "inline-tools": [
        {
            "assistant": span("Eight legs each, so multiply.") + "<python>print(14*8)</python>",
            "tool_result": "<result>112</result>",
        },
        answer("\\boxed{112}", span("That is the total.")),
    ],
    "thought-markers": [answer("There are \\boxed{54} jars.", span("Nine sixes make fifty-four."))],
    "alpaca-input": [answer("\\boxed{42}", span("13 + 8 is 21, and 21 more makes \\boxed{42}."))],
    "value-parts": [answer("Mercury.", NO_THOUGHT)],
    "swift-roles": [call("stock", '{"count": 230}', NO_THOUGHT, bin=4), answer("Bin 4 holds 230 bolts.")],
    "parallel-one-result": [
        call("price", '{"eur": 25}', NO_THOUGHT, item="kettle"),
        call("price", '{"eur": 31}', item="toaster"),
        answer("25 and 31 euros."),
    ],
    "closing-tag-in-argument": [
        call("save_note", "saved", NO_THOUGHT, text="A call ends with </tool_call> on its own line."),
        answer("The note is saved."),
    ],
}


@pytest.fixture
def data(cli):
    return lambda command, name, *options: [
        json.loads(line) for line in cli("data", command, CASES / name, *options).splitlines()
    ]


@pytest.mark.parametrize("name", CONVERTED)
def test_a_public_layout_converts(data, logged, name):
    (record,) = data("convert", f"{name}.jsonl", "--format", "paper")
    assert record["rounds"] == CONVERTED[name]
    assert "Tags" not in logged.text and logged.messages[-1].startswith("1 of 1 rows converted. Made ")


@pytest.mark.parametrize("options", [[], ["--columns", "question=instruction,solution=output"]])
def test_alpacas_input_is_in_the_question(data, options):
    assert data("convert", "alpaca-input.jsonl", *options)[0]["question"] == "Add up the numbers.\n\n13, 8 and 21"


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("final-answer-column.jsonl", "answer", "4"),
        ("choice-index.jsonl", "answer", "B"),
        ("verl-system.jsonl", "system", "POLICY: customer id 77."),
    ],
)
def test_a_problem_is_shown_and_trained_on_as_it_was_meant(data, name, field, value):
    (shown,) = data("show", name)
    assert shown[field] == value
    assert [problem.record() for problem in Source(path=str(CASES / name)).problems()] == [shown]


def test_decimal_commas_are_announced_and_can_be_kept(data, logged):
    assert [row["answer"] for row in data("show", "list-or-decimal.csv", "--decimals", "point")] == ["3,5", "1.250"]
    assert not logged.messages
    assert [row["answer"] for row in data("show", "list-or-decimal.csv")] == ["3.5", "1250"]
    assert "commas are taken as decimal" in logged.text


def test_a_stray_quote_is_named_by_its_line(cli):
    assert "line 2: a quoted cell runs over" in cli("data", "show", CASES / "stray-quote.csv", ok=False)


def test_a_single_backslash_is_refused(cli):
    assert "line 1: the LaTeX \\frac has" in cli("data", "show", CASES / "single-backslash.jsonl", ok=False)
