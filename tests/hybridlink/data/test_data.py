import gzip
import itertools
import json
import re
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridlink import markup
from hybridlink.data.generator import generate
from hybridlink.data.io.readers import read_rows
from hybridlink.data.io.rows import make_row
from hybridlink.data.sources import Source, mixture
from hybridlink.data.trajectories import parse_trajectory
from hybridlink.data.worked import spell_out
from hybridlink.errors import InputError
from tests.support.tiny import SHARED, read_lines, sum_row, write_rows

CLEAN = [("Half of 14, café?", ("7",)), ("Bond's number;\nall of it?", ("007",))]
CSV = 'question,answer\n"Half of 14, café?",7\n"Bond\'s number;\nall of it?",007\n'
ROWS = [{"Question": CLEAN[0][0], "Answer": 7.0}, {"Question": CLEAN[1][0], "Answer": "007"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in ROWS)


def problems(path):
    return [(problem.question, problem.answers) for problem in Source(path=str(path)).problems()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.jsonl", JSONL.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl.gz", gzip.compress(JSONL.encode("utf-16"), mtime=0)),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.csv", CSV.encode()),
        (
            "A.CSV",
            ("My problems,\n\n" + CSV.replace("question", " Question ") + ",\n").replace("\n", "\r\n").encode("utf-16"),
        ),
        ("a.csv", CSV.replace('",', '";').replace("n,a", "n;a").encode("utf-8-sig")),
        ("a.tsv", CSV.replace('",', '"\t').replace("n,a", "n\ta").encode()),
        ("a.txt", CSV.replace('",', '"\t').replace("n,a", "n\ta").encode("utf-16")),
        ("a.txt", JSONL.encode("utf-8-sig")),
    ],
    ids=["jsonl", "bom-crlf", "gzip-utf16", "json", "csv", "title-utf16", "semicolons", "tsv", "excel", "txt"],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert problems(tmp_path / name) == CLEAN


def test_parquet_with_verls_columns(tmp_path):
    rows = [{"ability": "qa", "reward_model": {"ground_truth": ["a", "b"]}, "extra_info": {"question": "Q?"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert problems(tmp_path / "a.parquet") == [("Q?", ("a", "b"))]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"question": "a", "answer": 1}\n\n{"question": \n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"question": "a", "answer": 1}\n{"question": "b"}\n', "a.jsonl, line 2: no answer"),
        ("a.jsonl", b'{"question": "a", "answer": NaN}\n', "line 1: an answer should be text or a number"),
        ("a.jsonl", b'{"question": "a", "answer": 1}\n{"question": "\x81"}', "a.jsonl, line 2: not text in utf-8"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b"\n", "no rows"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "a.jsonl.gz: Compressed file ended"),
        ("a.csv", b"question,answer\nOne, two,3\n", "line 2: more cells than the header"),
        ("a.csv", b"x,y\n1,2\n", "no header line"),
        ("a.parquet", b"PAR1 and no more", "not a whole parquet file"),
    ],
    ids=range(10),
)
def test_a_broken_file_is_named_with_its_line(cli, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in cli("data", "show", tmp_path / name, ok=False)


@pytest.mark.parametrize(
    ("rounds", "message"),
    [
        ([{"assistant": "<think><latent>a</think>"}], "</think> inside a latent span"),
        ([{"assistant": "<think><latent>a"}], "never closed"),
        ([{"assistant": "<latent>a</latent>"}], "outside a think block"),
        ([{"assistant": "<python>1<think></python>", "tool_result": "1"}, {"assistant": "a"}], "cannot hold a think"),
        ([{"assistant": "<python>1</python> more", "tool_result": "1"}, {"assistant": "a"}], "must end its round"),
        ([{"assistant": "<python>1</python>"}, {"assistant": "a"}], "needs a `tool_result`"),
        ([{"assistant": "a", "tool_result": "1"}, {"assistant": "a"}], "without a tool call"),
        ([{"assistant": "<tool>clock</tool>", "tool_result": "1"}, {"assistant": "a"}], "a call looks like"),
        ([{"text": "a"}], "'rounds.0.assistant' is missing"),
    ],
)
def test_a_trajectory_that_could_never_be_generated_is_refused(rounds, message):
    with pytest.raises(InputError, match=f"here.*{re.escape(message)}"):
        parse_trajectory(make_row({"question": "Q", "rounds": rounds}, "here"))


@given(
    st.lists(st.sampled_from([*markup.ANCHORS, "<tool>", "</tool>", "<python>", "</python>", "a", "{}"]), max_size=8)
)
def test_any_markup_is_read_whole_or_refused(pieces):
    rounds = [{"assistant": "".join(pieces), "tool_result": "1"}, {"assistant": "a"}]
    try:
        trajectory = parse_trajectory(make_row({"question": "Q", "rounds": rounds}, "here"))
    except InputError as error:
        assert str(error).startswith("here, round 1: ")
    else:
        assert trajectory.record()["rounds"] == rounds


def test_show_reads_both_schemas_and_refuses_a_newer_one(cli, tmp_path):
    call = {"assistant": '<tool>{"name": "clock", "arguments": {}}</tool>', "tool_result": "noon"}
    wide = {"system": "S", "turns": [sum_row(1, 2), {"question": "Time?", "rounds": [call, {"assistant": "Noon."}]}]}
    first, second = map(
        json.loads, cli("data", "show", write_rows(tmp_path / "a.jsonl", [sum_row(1, 2), wide])).splitlines()
    )
    assert (first["question"], first["answer"], len(first["rounds"])) == ("What is 1 plus 2?", "3", 2)
    assert (second["system"], second["turns"][1]["rounds"][0]) == ("S", call)
    assert "newer" in cli("data", "show", write_rows(tmp_path / "b.jsonl", [wide | {"format_version": 3}]), ok=False)


def test_generated_problems_are_seeded_varied_right_and_split():
    def take(split, seed):
        return list(itertools.islice(generate(split, seed), 1500))

    train, test = take("train", 0), take("test", 0)
    assert train == take("train", 0) != take("train", 1)
    assert len({solution.question for solution in train + test}) == 3000
    assert all(eval(solution.code) == int(solution.answer) > 0 for solution in train + test)
    shapes = Counter(re.sub(r"\d+", "n", solution.code) for solution in train)
    assert len(shapes) >= 9 and shapes.most_common(1)[0][1] < 0.6 * len(train)


def test_the_generate_command(cli, tmp_path):
    cli("data", "generate", "--count", 3, "--split", "test", "--out", tmp_path / "a.jsonl")
    source = Source(path=str(tmp_path / "a.jsonl"))
    assert [problem.answers[0] for problem in source.problems()] == [
        solution.answer for solution in itertools.islice(generate("test"), 3)
    ]


def test_thoughts_quote_the_question():
    question = "Al has 9 red pens and 2.5 cups of tea. He is 4."
    assert spell_out("(9 - 2.5) / (4 * 3)", question) == "9 red pens minus 2.5 cups, divided by (4 times 3)"
    with pytest.raises(ValueError, match="not plain arithmetic"):
        spell_out("__import__('os')", question)


def test_converters_run_the_code_and_drop_rows_where_it_disagrees(cli, tmp_path):
    mawps = {
        "Question": "Al 's box has number0 pens , less number1 .",
        "Equation": "/ - number0 number1 4",
        "Numbers": "9.0 2.0",
    }
    gsm8k = {"question": "Q?", "answer": "Half is 48/2 = <<48/2=24>>24.\nSo <<48+24=72>>72.\n#### 72"}
    rows = [mawps | {"Answer": 1.75}, mawps | {"Answer": 3}, gsm8k, {"question": "Q?", "answer": "Plainly.\n#### 1"}]
    cli("data", "convert", write_rows(tmp_path / "in.jsonl", rows), "--out", tmp_path / "out.jsonl")
    first, second = read_lines(tmp_path / "out.jsonl")
    assert first["question"] == "Al's box has 9 pens, less 2."
    assert first["rounds"][0]["assistant"].endswith("<python>(9-2)/4</python>")
    assert second["rounds"][0] == {
        "assistant": "<think>Plan:<latent> Half is 48/2 = 24. So 72.</latent></think><python>x1=48/2\n48+x1</python>",
        "tool_result": "<result>72.0</result>",  # The result is as Python prints it, and not as the data set has it.
    }
    cli("data", "convert", tmp_path / "in.jsonl", "--out", tmp_path / "out.jsonl", "--holdout", 1, "--overwrite")
    parts = read_lines(tmp_path / "out.jsonl") + read_lines(tmp_path / "out.heldout.jsonl")
    assert sorted(parts, key=lambda row: row["id"]) == [first, second]
    assert "replace the input" in cli(
        "data", "convert", tmp_path / "in.jsonl", "--out", tmp_path / "in.jsonl", ok=False
    )


@pytest.mark.skipif(not SHARED.exists(), reason="no benchmark files")
@pytest.mark.parametrize("name", ["mawps", "gsm8k"])
def test_real_rows_convert(cli, tmp_path, name):
    with gzip.open(SHARED / name / "train.jsonl.gz") as file:
        (tmp_path / "in.jsonl").write_bytes(b"".join(itertools.islice(file, 40)))
    records = [json.loads(line) for line in cli("data", "convert", tmp_path / "in.jsonl").splitlines()]
    assert len([parse_trajectory(make_row(record, name)) for record in records]) >= 34


def test_mixtures_follow_their_weights_and_use_every_row():
    sources = [Source(path="a", weight=3), Source(path="b", weight=1)]
    drawn = Counter(itertools.islice(mixture(sources, [2, 10], "seed"), 40))
    assert drawn == {(0, 0): 15, (0, 1): 15} | {(1, row): 1 for row in range(10)}
    assert len(set(itertools.islice(mixture([Source(path="a"), Source(path="b")], [7, 30], "seed"), 37))) == 37


@pytest.mark.parametrize(
    ("name", "content", "values"),
    [
        ("a.csv", "Pages;\nTitle;Text\nOslo;A city, cold\n", {"title": "Oslo", "text": "A city, cold"}),
        ("a.tsv", "id\tcontents\n1\tA city\n", {"id": "1", "contents": "A city"}),
        ("a.tsv", "text\nA city, cold\n", {"text": "A city, cold"}),
    ],
)
def test_a_corpus_table_has_its_header_found(tmp_path, name, content, values):
    (tmp_path / name).write_text(content)
    assert [row.values for row in read_rows(tmp_path / name)] == [values]
