import contextlib
import csv
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridlink import markup
from hybridlink.data.conversion import Unusable
from hybridlink.data.convert import job
from hybridlink.data.convert.chats import from_chat, in_chat_format
from hybridlink.data.io.rows import make_row
from hybridlink.data.problems import parse_open_problem
from hybridlink.data.sources import Source
from hybridlink.data.trajectories import parse_trajectory
from hybridlink.errors import InputError
from hybridlink.utils.threads import in_order
from tests.support.damage import damaged
from tests.support.tiny import read_lines, write_rows

PAGES = {
    "Blue Hour (novel)": "Blue Hour is a novel by Ines Maro.",
    "Ines Maro": "She grew up in Porto.",
    "Red Dawn": "Red Dawn is a play by an unnamed writer.",
    "Secret Writer": "He lived in Oslo.",
}
BRIDGE = {"id": "a", "question": "Where was the author of Blue Hour raised?", "answer": "Porto"}
GOLD = ["Ines Maro", "Blue Hour (novel)"]
UNSEEN = {"id": "b", "question": "Where was the author of Red Dawn raised?", "answer": "Oslo"}
UNSEEN["supporting_facts"] = [["Red Dawn", 0], ["Secret Writer", 0]]


def call(identifier, name, **arguments):
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Warmer: Oslo or Rome?"}]},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "I need both.",
        "tool_calls": [call("1", "weather", city="Oslo"), call("2", "weather", city="Rome")],
    },
    {"role": "tool", "tool_call_id": "2", "content": "20"},
    {"role": "tool", "tool_call_id": "1", "content": "5 </result>"},
    {"role": "assistant", "content": "Rome."},
    {"role": "user", "content": "By how much?"},
    {
        "role": "assistant",
        "content": "<think>Subtract them.</think>One sum.",
        "tool_calls": [call("3", "run", c="20-5")],
    },
    {"role": "tool", "tool_call_id": "3", "content": "15"},
    {"role": "assistant", "content": "\\boxed{15}"},
]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Gives °C.", "parameters": {"city": {}}}}]
SHAREGPT = [
    {"from": "human", "value": "Who wrote it?"},
    {"from": "function_call", "value": '{"name": "search", "arguments": {"query": "author"}}'},
    {"from": "observation", "value": "Maro"},
    {"from": "gpt", "value": '<think>Check her age.</think><tool_call>{"name": "age", "arguments": {}}</tool_call>'},
    {"from": "human", "value": "<tool_response>\n40\n</tool_response>"},
    {"from": "gpt", "value": "<answer>Maro</answer>"},
]
SOLUTION = {"problem": "Half of 1?", "solution": "Divide by two: $\\boxed{\\frac{1}{2}}$."}


@pytest.fixture
def search(tmp_path):
    corpus = write_rows(tmp_path / "pages.jsonl", [{"title": title, "text": text} for title, text in PAGES.items()])
    return ["--search.corpus", corpus, "--search.top_k", 1, "--search.index_dir", tmp_path / "index"]


def rounds(turn):
    return [(step["assistant"], step.get("tool_result")) for step in turn["rounds"]]


def queries(record):
    return [step.call.argument for step in parse_trajectory(make_row(record, "")).rounds() if step.call]


@pytest.mark.parametrize(
    "facts",
    [
        {"supporting_facts": {"title": GOLD, "sent_id": [0, 0]}},
        {"supporting_facts": [[title, 0] for title in GOLD]},
        {"paragraphs": [{"title": title, "is_supporting": title in GOLD} for title in PAGES]},
    ],
    ids=["hub", "hotpotqa", "musique"],
)
def test_each_hop_holds_what_the_search_tool_returns(cli, convert, search, facts):
    (record,) = convert([BRIDGE | facts], *search)
    assert queries(record) == [BRIDGE["question"], "Ines Maro"]
    options = [str(word).replace("--search.", "--") for word in search]
    for query, step in zip(queries(record), record["rounds"], strict=False):
        assert step["tool_result"] == cli("tool", "search", *options, query).strip()
    assert rounds(record)[2:] == [("<answer>\\boxed{Porto}</answer>", None)]
    assert (record["id"], record["answer"], record["evidence_retrieved"]) == ("a", "Porto", True)


def test_an_unseen_title_is_never_searched_for_and_its_row_is_counted(convert, search, logged):
    rows = [BRIDGE | {"supporting_facts": GOLD}, UNSEEN, BRIDGE | {"supporting_facts": GOLD, "answer": "Lima"}]
    assert [record["id"] for record in convert(rows, *search)] == ["a"]
    assert "1 dropped, first at line 2: a supporting page was not retrieved" in logged.text
    assert "1 dropped, first at line 3: the results do not hold the answer" in logged.text
    kept = convert(rows, *search, "--keep-unsupported")[1]
    assert (queries(kept), kept["evidence_retrieved"]) == ([UNSEEN["question"]], False)
    assert "3 of 3 rows converted, 2 of them without their evidence" in logged.text
    assert "no rows left" in convert([UNSEEN], *search, ok=False)
    assert "--search.corpus" in convert(rows, ok=False)
    assert "did you mean 'corpus'" in convert(rows, "--search.korpus", "x", ok=False)


def test_openai_messages_with_parallel_calls_and_two_turns(convert):
    (record,) = convert([{"messages": CHAT, "tools": TOOLS}], "--tool-names", "run=python")
    first, second = record["turns"]
    weather = '<tool>{"name": "weather", "arguments": {"city": "%s"}}</tool>'
    assert (first["question"], second["question"]) == ("Warmer: Oslo or Rome?", "By how much?")
    assert rounds(first) == [
        ("<think>\n<latent>I need both.</latent>\n</think>" + weather % "Oslo", "<result>5 &lt;/result></result>"),
        (weather % "Rome", "<result>20</result>"),
        ("<answer>Rome.</answer>", None),
    ]
    assert rounds(second) == [
        ("<think>\n<latent>Subtract them.</latent>\nOne sum.\n</think><python>20-5</python>", "<result>15</result>"),
        ("<answer>\\boxed{15}</answer>", None),
    ]
    assert record["system"].startswith("Be brief.\n\n") and 'Gives °C. Arguments: {"city": {}}' in record["system"]


def test_sharegpt_in_json_and_in_a_table(cli, convert, tmp_path):
    (record,) = convert([{"conversations": SHAREGPT, "answer": "Maro"}])
    assert rounds(record) == [
        ("<think>\n</think><search>author</search>", "<result>Maro</result>"),
        (
            '<think>\n<latent>Check her age.</latent>\n</think><tool>{"name": "age", "arguments": {}}</tool>',
            "<result>40</result>",
        ),
        ("<answer>Maro</answer>", None),
    ]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Dialogue", "Answer"], [SHAREGPT, "Maro"]])
    options = ["--columns", "conversations=Dialogue", "--format", "paper"]
    assert json.loads(cli("data", "convert", tmp_path / "in.csv", *options)) == record


def test_a_question_with_its_solution(convert):
    boxed, given = convert([SOLUTION, {"question": "Q?", "rationale": "Two and five.", "answer": 7}])
    think = f"<think>\n<latent>{SOLUTION['solution']}</latent>\n</think>"
    assert rounds(boxed) == [(think + "<answer>\\boxed{\\frac{1}{2}}</answer>", None)]
    assert (boxed["answer"], given["answer"]) == ("\\frac{1}{2}", "7")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": CHAT[:5]}, "no question or no final reply"),
        ({"messages": CHAT[:3]}, "a tool call has no result"),
        ({"messages": CHAT[:4] + CHAT[5:]}, "do not pair up"),
        ({"messages": [*CHAT[:4], CHAT[4] | {"tool_call_id": "9"}, CHAT[5]]}, "do not pair up"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
        ({"messages": [CHAT[1], CHAT[2] | {"tool_calls": [call("1", "search", q="a", k=2)]}, *CHAT[4:6]]}, "OTHER"),
        ({"messages": [CHAT[1], {"role": "asistant"}]}, "line 1, message 2: unknown role 'asistant'"),
        ({"messages": "hello"}, "line 1: the messages should be a list"),
        ({"question": "Q?", "solution": "Seven."}, "no answer column"),
        ({"question": "Q?", "answer": "7"}, "line 1: no trace to convert"),
    ],
)
def test_a_row_that_cannot_be_converted_is_explained_and_nothing_is_overwritten(convert, tmp_path, row, message):
    (tmp_path / "out.jsonl").write_text("precious")
    assert message in convert([row], "--out", tmp_path / "out.jsonl", "--overwrite", ok=False)
    assert (tmp_path / "out.jsonl").read_text() == "precious"


CHOICES = [{"label": ["A", "B"], "text": ["Oslo", "Rome"]}, [{"label": "A", "text": "Oslo"}]]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "tools": TOOLS},
        {"conversations": SHAREGPT},
        {"prompt": CHAT[:7], "answer": "15"},
        *({"question": "Where?", "choices": choices, "answer": "A"} for choices in CHOICES),
    ],
    ids=["openai", "sharegpt", "prompt", "arc", "options"],
)
def test_a_damaged_row_is_read_or_refused_with_its_line(row):
    readers = [lambda row: from_chat(row, 0, {}), lambda row: in_chat_format(row, 0, {})]
    readers.append(lambda row: parse_open_problem(row, 0))
    refusals = []
    for values, read in itertools.product(damaged(row), readers):
        try:
            with contextlib.suppress(Unusable):  # Such a row is counted by its reason.
                read(make_row(values, "line 7"))
        except InputError as error:
            refusals.append(str(error))
    assert refusals and all(refusal.startswith("line 7") for refusal in refusals)


def test_a_file_is_replaced_only_when_asked(cli, convert, tmp_path):
    (out := tmp_path / "out.jsonl").write_text("precious")
    assert "pass --overwrite" in convert([SOLUTION], "--out", out, ok=False)
    assert "pass --overwrite" in cli("data", "generate", "--out", out, ok=False)
    assert out.read_text() == "precious"
    convert([SOLUTION], "--out", out, "--overwrite")
    assert len(read_lines(out)) == 1


def test_python_converts_rows_as_the_command_converts_their_file(convert, tmp_path):
    rows = [{"Frage": "Half of 1?", "solution": SOLUTION["solution"]}]
    job.convert(rows, tmp_path / "out.jsonl", columns={"question": "Frage"})
    assert read_lines(tmp_path / "out.jsonl") == convert([SOLUTION])
    with pytest.raises(InputError, match="unknown key 'holdot'"):
        job.convert(rows, tmp_path / "other.jsonl", holdot=1)


def test_no_held_out_question_is_trained_on_even_after_a_later_conversion(convert, tmp_path):
    rows = [SOLUTION | {"problem": f"Q{number}?" + " " * trace} for trace in range(4) for number in range(20)]
    out, heldout = tmp_path / "out.jsonl", tmp_path / "out.heldout.jsonl"
    convert(rows, "--out", out, "--holdout", 10)
    kept, held = ([row["question"] for row in read_lines(path)] for path in (out, heldout))
    assert (len(kept), len(held)) == (68, 12) and not {*kept} & {*held}
    assert "nothing to train on" in convert(rows[::20], "--out", out, "--holdout", 1, "--overwrite", ok=False)
    convert(rows, "--out", out, "--overwrite")
    assert len(read_lines(out)) == 80 and not heldout.exists()
    write_rows(heldout, [SOLUTION])
    convert(rows, "--out", out, "--overwrite")
    assert read_lines(heldout) == [SOLUTION]


def test_an_output_that_would_be_misnamed_is_refused(convert, tmp_path):
    for out in (tmp_path, tmp_path / "out.csv"):
        assert "--out: expected the name of a JSONL file" in convert([SOLUTION], "--out", out, ok=False)


TAGS = [*markup.ANCHORS, "<tool>", "</tool>", "<python>", "</python>", "</search>", "<result>", "</answer>", "a", " "]
TEXT = st.lists(st.sampled_from(TAGS), max_size=5).map("".join)


@given(TEXT, TEXT, TEXT, TEXT, st.sampled_from(["python", "mine"]))
def test_tags_in_a_chat_never_break_its_trajectory(reasoning, remark, argument, reply, tool):
    asking = {
        "role": "assistant",
        "content": remark,
        "reasoning": reasoning,
        "tool_calls": [call("1", tool, a=argument)],
    }
    messages = [CHAT[1], asking, CHAT[4], {"role": "assistant", "content": reply}]
    try:
        record = from_chat(make_row({"messages": messages}, "here"), 0, {})
    except Unusable:
        return
    trajectory = parse_trajectory(make_row(record, "here"))
    assert next(trajectory.rounds()).call.argument in (argument.strip(), {"a": argument})
    assert not trajectory.has_empty_span


def test_sft_and_rl_take_what_was_converted(cli, convert, search, base, tmp_path, logged):
    rows = [{"messages": CHAT, "tools": TOOLS}, {"conversations": SHAREGPT}, SOLUTION]
    convert(rows, "--out", tmp_path / "chats.jsonl")
    questions = [BRIDGE["question"] + "?" * number for number in range(3)]
    hops = [
        BRIDGE | {"id": number, "question": text, "supporting_facts": GOLD} for number, text in enumerate(questions)
    ]
    convert(hops, *search, "--out", tmp_path / "hops.jsonl", "--holdout", 1)
    ids = [
        [problem.id for problem in Source(path=str(tmp_path / f"hops{end}.jsonl")).problems()]
        for end in ("", ".heldout")
    ]
    assert len(ids[1]) == 1 and sorted(ids[0] + ids[1]) == ["0", "1", "2"]
    data = json.dumps([str(tmp_path / "chats.jsonl"), str(tmp_path / "hops.jsonl")])
    cli("sft", "--model", base, "--data", data, "--output", tmp_path / "run", "--system-prompt", "S", "--dry-run")
    assert "chats.jsonl: 3 of 3 rows kept" in logged.text and "hops.jsonl: 2 of 2 rows kept" in logged.text


def test_threads_keep_the_order_and_read_only_a_little_ahead():
    source = iter(range(10_000))
    results = in_order(lambda number: -number, source)
    assert [next(results) for _ in range(50)] == [-number for number in range(50)]
    assert next(source) < 100


def test_threads_finish_the_items_before_one_that_cannot_be_read():
    results = in_order(lambda number: -number, map(int, "12x4"))
    assert [next(results), next(results)] == [-1, -2]
    with pytest.raises(ValueError, match="'x'"):
        next(results)


@pytest.mark.parametrize(
    ("command", "shown", "unusable"),
    [
        ("convert", "--search.top-k", "--plugins"),
        ("annotate", "--judge.url", "exit-rule"),
        ("show", "--decimals", "--out"),
        ("generate", "--seed", "--columns"),
    ],
)
def test_help_shows_no_flag_that_the_command_cannot_use(cli, command, shown, unusable):
    text = cli("data", command, "--help")
    assert shown in text and unusable not in text


def test_repeated_mappings_add_up_and_an_unusable_flag_is_refused(convert):
    reply = '<tool_call>[{"name": "a"}, {"name": "b"}]</tool_call><result>1</result><result>2</result>So.'
    flags = "--columns question=q --columns response=r --tool-names a=first --tool-names b=second"
    (record,) = convert([{"q": "Q?", "r": reply}], *flags.split())
    assert record["question"] == "Q?"
    assert "unrecognized arguments: --plugins.timeout" in convert([SOLUTION], "--plugins.timeout=5", ok=False)
    assert '"first"' in record["rounds"][0]["assistant"] and '"second"' in record["rounds"][1]["assistant"]
