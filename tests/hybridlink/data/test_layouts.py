"""Rows in the layouts of public data sets become the right trajectories."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridlink.data.conversion import Unusable
from hybridlink.data.convert.chats import from_chat
from hybridlink.data.io.rows import make_row
from hybridlink.data.trajectories import parse_trajectory

CODE = "print(6*7)"
FENCED = f"\n```python\n{CODE}\n```\n"
CALL = {"name": "times", "arguments": {"a": 6}}
WRITTEN = f"<tool>{json.dumps(CALL)}</tool>"
BOX = "<answer>\\boxed{42}</answer>"


def chat(*replies):
    """Build a chat row. After the question, each reply is the assistant's content, or a role with its content."""
    pairs = [("user", "Q?"), *(reply if isinstance(reply, tuple) else ("assistant", reply) for reply in replies)]
    return {"messages": [{"role": role, "content": content} for role, content in pairs]}


def span(text):
    return f"<think>\n<latent>{text}</latent>\n</think>"


def rounds(record):
    return [(step.assistant, step.output) for step in parse_trajectory(make_row(record, "here")).rounds()]


def parts(**values):
    return [{"type": kind, "value": value} for kind, value in values.items()]


WITH_A_CALL = {
    "arpo": ("python", [f"<think>Go.</think><python>{CODE}</python><result>42</result><think>Done.</think>{BOX}"]),
    "arpo-one-block": ("python", [f"<think>Go.<python>\n{CODE}\n</python>\n<result>\n42\n</result>Done.</think>{BOX}"]),
    "retool": ("python", [f"Go.\n<code>{FENCED}</code>\n<interpreter>42</interpreter>\nDone.\n{BOX}"]),
    "retool-turns": ("python", [f"Go.<code>{FENCED}</code>", ("user", "<interpreter>42</interpreter>"), f"Done.{BOX}"]),
    "search-r1": (
        "search",
        [f"<think>Go.</think>\n<search> six </search>\n\n<information>42</information>\n\n<think>Done.</think>\n{BOX}"],
    ),
    "search-r1-turns": (
        "search",
        ["<think>Go.</think><search>six</search>", ("user", "<information>42</information>"), f"Done.{BOX}"],
    ),
    "hermes-inline": (
        "times",
        [f"Go.<tool_call>{json.dumps(CALL)}</tool_call>\n<tool_response>42</tool_response>Done.{BOX}<|im_end|>"],
    ),
    "hermes-python-quotes": ("times", [f"Go.<tool_call>\n{CALL}\n</tool_call>", ("tool", "42"), f"Done.{BOX}"]),
    "swift": ("times", ["<think>Go.</think>", ("tool_call", json.dumps(CALL)), ("tool_response", "42"), f"Done.{BOX}"]),
    "llama-factory": (
        "times",
        [
            parts(reasoning="Go.", tool_call=json.dumps(CALL)),
            ("tool", parts(text="42")),
            parts(reasoning="Done.", text="\\boxed{42}"),
        ],
    ),
    "anthropic": (
        "times",
        [
            [
                {"type": "thinking", "thinking": "Go."},
                {"type": "tool_use", "id": "x", "name": "times", "input": {"a": 6}},
            ],
            ("user", [{"type": "tool_result", "tool_use_id": "x", "content": [{"type": "text", "text": "42"}]}]),
            f"Done.{BOX}",
        ],
    ),
    "toolace": (
        "times",
        ["<think>Go.</think>[times(a=6)]", ("tool", '[{"name": "times", "results": 42}]'), f"Done.{BOX}"],
    ),
}


@pytest.mark.parametrize("layout", WITH_A_CALL)
def test_every_way_to_write_a_call_gives_the_same_rounds(convert, logged, layout):
    tool, replies = WITH_A_CALL[layout]
    call = {"python": f"<python>{CODE}</python>", "search": "<search>six</search>", "times": WRITTEN}[tool]
    (record,) = convert([chat(*replies)])
    assert rounds(record) == [(span("Go.") + call, "42"), (span("Done.") + BOX, "")]
    assert logged.messages == ["1 of 1 rows converted. Made 2 spans, 1 call and 1 turn."]


@pytest.mark.parametrize("columns", [("question", "response"), ("instruction", "output")])
def test_calls_in_a_solution_are_rounds_too(convert, columns):
    (record,) = convert([dict(zip(columns, ["Q?", *WITH_A_CALL["arpo"][1]], strict=True))])
    assert rounds(record) == [(f"{span('Go.')}<python>{CODE}</python>", "42"), (span("Done.") + BOX, "")]


@pytest.mark.parametrize(
    "reply",
    [
        "<|begin_of_thought|>\n\nGo.\n\n<|end_of_thought|>\n\n<|begin_of_solution|>\n\nSo.\n\n<|end_of_solution|>",
        "<reasoning>Go.</reasoning>\n<answer>So.</answer>",
        "[THINK]Go.[/THINK]So.",
        "Go.</think>So.",
    ],
)
def test_a_marked_thought_is_a_span_without_its_markers(convert, reply):
    in_chat, in_solution = convert([chat(reply), {"question": "Q?", "solution": reply, "answer": 42}])
    assert rounds(in_chat) == [(span("Go.") + "<answer>So.</answer>", "")]
    assert "".join(rounds(in_solution)[0][0].split()) == "".join((span("Go.So.") + BOX).split())


@pytest.mark.parametrize("text", ["a </tool_call> b", "<tool_call>{}</tool_call>", "</think>", "<python>1</python>"])
def test_an_argument_and_a_result_stay_whole_whatever_tags_they_hold(convert, logged, text):
    call = json.dumps({"name": "note", "arguments": {"text": text}})
    result = ("user", "<tool_response>a </tool_response> b</tool_response>")
    for record in convert(
        [chat(reply, result, "Saved.") for reply in (f"Go.<tool_call>{call}</tool_call>", ("tool_call", call))]
    ):
        step = next(parse_trajectory(make_row(record, "here")).rounds())
        assert (step.call.argument, step.output) == ({"text": text}, "a </tool_response> b")
    assert "Tags" not in logged.text


@pytest.mark.parametrize(
    ("calls", "results"),
    [
        (
            '[Get Price(item="a, (b)", from=[1, 2]), stock()]',
            [{"name": "stock", "results": 2}, {"name": "Get Price", "results": 1}],
        ),
        (
            (
                "function_call",
                json.dumps([{"name": "Get Price", "arguments": {"item": "a, (b)", "from": [1, 2]}}, {"name": "stock"}]),
            ),
            [1, 2],
        ),
    ],
    ids=["by-name", "in-order"],
)
def test_one_list_of_results_is_shared_out_among_the_calls(convert, calls, results):
    (record,) = convert([chat(calls, ("tool", json.dumps(results)), "So.")])
    *steps, _ = parse_trajectory(make_row(record, "here")).rounds()
    assert [(step.call.tool, step.call.argument, step.output) for step in steps] == [
        ("Get Price", {"item": "a, (b)", "from": [1, 2]}, "1"),
        ("stock", {}, "2"),
    ]


@pytest.mark.parametrize(
    ("replies", "reason"),
    [
        (["[times(a=6)]"], "a tool call has no result"),
        (["<think>Go.</think><search>six</search>"], "a tool call has no result"),
        (["<search>six</search><information>42</information>"], "no final reply"),
        (["<|begin_of_thought|>Go on and on"], "never closed"),
        (
            ["[a(), b()]", ("tool", '[{"name": "a", "results": 1}, {"name": "c", "results": 2}]'), "So."],
            "do not pair up",
        ),
        ([parts(image_url="a.png")], "not text (image_url)"),
    ],
)
def test_an_unfinished_trace_is_dropped_for_its_true_reason(convert, replies, reason):
    assert reason in convert([chat(*replies)], ok=False)


@pytest.mark.parametrize("reply", ["Use <code>ls</code>", "[see (a)]", "[f(x), g(x)]", "<code>1</code> is HTML"])
def test_a_reply_that_only_looks_like_a_call_stays_a_reply(convert, reply):
    (record,) = convert([chat(f"<think>Go.</think>{reply}")])
    assert rounds(record) == [(f"{span('Go.')}<answer>{reply}</answer>", "")]


def test_a_call_that_is_drafted_in_a_thought_is_not_made(convert):
    draft = f"Say <tool_call>{json.dumps(CALL)}</tool_call>."
    (record,) = convert(
        [chat(f"<think>{draft}</think><tool_call>{json.dumps(CALL)}</tool_call>", ("tool", "42"), "So.")]
    )
    assert rounds(record) == [(span(draft) + WRITTEN, "42"), ("<answer>So.</answer>", "")]


@pytest.mark.parametrize("options", [[], ["--columns", "question=instruction", "--columns", "solution=output"]])
def test_alpacas_question_holds_its_input(convert, options):
    row = {"instruction": "Multiply.", "input": "6 and 7", "output": "It is \\boxed{42}.", "system": "Be brief."}
    solved, told, later = convert(
        [row, row | {"input": "", "output": "What?"}, row | {"history": [["Hi", "Hello"]]}], *options
    )
    assert (solved["question"], solved["answer"]) == ("Multiply.\n\n6 and 7", "42")
    assert rounds(solved) == [(span(row["output"]) + BOX, "")]
    assert (told["question"], rounds(told)) == ("Multiply.", [("<think>\n</think><answer>What?</answer>", "")])
    assert [turn["question"] for turn in later["turns"]] == ["Hi", solved["question"]]
    assert all(record["system"].startswith("Be brief.\n\n") for record in (solved, told, later))


def test_a_solution_in_a_list_beside_its_final_answer(convert):
    (record,) = convert([{"question": "Q?", "solution": ["Go.", "Done."], "final_answer": ["42"]}])
    assert rounds(record) == [(span("Go.\nDone.") + BOX, "")]


def test_the_report_warns_of_what_may_have_been_misread(convert, logged):
    rows = [
        chat("So."),
        chat("<functioncall> f"),
        chat("A <result>1</result>"),
        chat("So.") | {"system": "Use <tool_call>."},
    ]
    convert(rows)
    assert "left in the replies of 2 rows, such as <functioncall> in the one with id 1" in logged.text
    assert "left in the prompts of 1 row, such as <tool_call> in the one with id 3" in logged.text
    assert "No row has reasoning" in logged.text
    assert logged.messages[-1] == "4 of 4 rows converted. Made 0 spans, 0 calls and 4 turns."


NAMES = ["think", "latent", "python", "search", "code", "tool", "tool_call", "result", "information", "answer"]
PIECES = [f"<{end}{name}>" for name in NAMES for end in ("", "/")] + ["a", " ", json.dumps(CALL), "[f(a=1)]", FENCED]
PIECES += ["<python>1</python><result>SECRET</result>"] * 4


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.booleans())
def test_any_tags_in_a_reply_give_a_valid_trajectory_that_is_not_trained_on_results(reply, answered):
    try:
        record = from_chat(make_row(chat(reply, *([("tool", "1")] * answered), "So."), "here"), 0, {})
    except Unusable:
        return
    assert not any("SECRET" in text for text, _ in rounds(record))


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        ('{"messages": [{"role": "user", "cont', "line 3: not valid JSON"),
        (json.dumps(chat(("narrator", "So."))), "line 3, message 2: unknown role"),
        ('{"question": "Q?"}', "line 3: no trace to convert"),
    ],
)
def test_the_odd_malformed_row_is_dropped_and_more_of_them_stop_the_conversion(cli, tmp_path, logged, bad, fault):
    good, path, out = json.dumps(chat("<think>Go.</think>So.")), tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    path.write_text("\n".join([good] * 2 + [bad] + [good] * 7))
    message = cli("data", "convert", path, "--out", out, "--max-unusable", 0.09, ok=False)
    assert f"{path}, {fault}" in message and "1 of 10 rows are malformed" in message and not out.exists()
    cli("data", "convert", path, "--out", out)
    assert [json.loads(line)["id"] for line in out.read_text().splitlines()] == [*"013456789"]
    assert f"9 of 10 rows converted; 1 dropped as malformed, first at {fault}" in logged.messages[-1]
