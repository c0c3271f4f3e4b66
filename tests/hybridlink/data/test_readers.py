import csv
import gzip
import json
import tracemalloc
from contextlib import redirect_stdout
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridlink.data.io.json_rows import json_rows
from hybridlink.data.io.readers import read_rows
from hybridlink.data.io.rows import MAX_DEPTH, MAX_ROW_CHARS, make_row
from hybridlink.data.problems import parse_problem
from hybridlink.data.sources import Source
from hybridlink.errors import InputError
from hybridlink.utils.console import log
from tests.support.tiny import sum_row, write_rows

ROW = '{"question": "Q", "answer": "007"}'
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


def problem(**values):
    parsed = parse_problem(make_row(values, "here"), 0)
    return parsed.question, parsed.answers


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


@given(st.lists(VALUES, max_size=4), st.sampled_from(["lines", "array", "wrapped"]), st.booleans(), st.integers(1, 9))
def test_json_is_read_the_same_wherever_it_is_cut(values, layout, indented, size):
    rows, indent = [{"a": value} for value in [0, *values]], 1 if indented else None
    documents = {"lines": rows, "array": [rows], "wrapped": [{"version": 1, "data": rows, "count": 12345}]}[layout]
    text = "\n".join(json.dumps(document, indent=indent) for document in documents)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    if layout == "wrapped":  # The wrapper's opening has to lie in the first piece.
        pieces = ["".join(pieces[:50]), *pieces[50:]]
    assert [row.values for row in json_rows(iter(filter(None, pieces)), "here", 0)] == rows


@pytest.mark.parametrize(
    "content",
    [
        f"[{ROW},{ROW},]".encode(),
        f"{ROW},\r{ROW}\r\x1a".encode(),
        f"{ROW}\n".encode("utf-8-sig") * 2,
        f"{ROW}\n{{}}\n{ROW}".encode("utf-16-be"),
    ],
    ids=["trailing-comma", "commas-cr", "joined-boms", "utf16-without-mark"],
)
def test_json_as_people_write_it(tmp_path, content):
    (tmp_path / "a.json").write_bytes(content)
    assert [row.values for row in read_rows(tmp_path / "a.json")] == [json.loads(ROW)] * 2


@pytest.mark.parametrize(("name", "first"), [("a.jsonl", "id"), ("a.json", "question")])
def test_a_rows_own_list_is_not_taken_for_the_rows(tmp_path, name, first):
    row = {first: "Q", "examples": [json.loads(ROW)], "answer": "1"}
    assert [read.values for read in read_rows(write_rows(tmp_path / name, [row]))] == [row]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", f'[\n{ROW},\n\n{{"question":\n "Q"}}]', "a.json, line 4: no answer"),
        ("a.json", f'[\n{ROW},\n{{"question": "Q",\n answer: 1}}]', "line 3: not valid JSON (Expecting property name"),
        ("a.json", f"[{ROW},\n{ROW}", "line 2: not valid JSON (the file ends inside an array)"),
        ("a.json", f'{{"data": [{ROW}], "test": [{ROW}]}}', "holds several lists"),
        ("a.jsonl", f'{ROW}\n{{"answer": 1, "answer": 2}}', "line 2: the key 'answer' is given twice"),
        ("a.jsonl", '{"answer": 1, "Answer": 2}', "line 1: two columns are called 'answer'"),
        ("a.jsonl", '{"a": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", "line 1: nested too deeply"),
        ("a.csv", 'question,answer\n"Two\nlines",1\n"Open,2\nQ,3\n', "a.csv, line 4: unexpected end of data"),
        ("a.csv", "question,answer\nQ,#DIV/0!\n", "line 2: '#DIV/0!' marks a missing answer"),
        ("a.csv", "question,answer\nQ,1\0\n", "line 2: holds a NUL"),
        ("a.xlsx", "PK\x03\x04", "save the table as CSV"),
    ],
    ids=range(11),
)
def test_a_broken_row_is_named_by_the_line_where_it_starts(cli, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    assert message in cli("data", "show", tmp_path / name, ok=False)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl.gz", f'{ROW}\n{{"question": "', "a"),
        ("a.csv.gz", "question,answer\n", "a"),
        ("a.csv.gz", 'question,answer\n"', "a" * 1023 + "\n"),
    ],
    ids=["json", "one-line", "many-lines"],
)
def test_an_endless_row_is_refused_at_the_limit(tmp_path, name, start, filler):
    block = gzip.compress(filler.encode() * ((1 << 20) // len(filler)), mtime=0)
    # The broken end would give another message, were it reached.
    (tmp_path / name).write_bytes(gzip.compress(start.encode()) + block * (3 * MAX_ROW_CHARS >> 20) + b"broken")
    with pytest.raises(InputError, match=f"line 2: the row is longer than the limit of {MAX_ROW_CHARS:,}"):
        list(read_rows(tmp_path / name))


@pytest.mark.parametrize(("command", "name"), [("show", "a.json"), ("show", "a.csv"), ("convert", "a.json")])
def test_memory_does_not_grow_with_the_file(cli, tmp_path, command, name):
    def peak(count):
        rows = [{"question": f"{number}{'Q' * 20_000}", "solution": "\\boxed{1}"} for number in range(count)]
        path = tmp_path / name
        write_table(path, rows) if name == "a.csv" else path.write_text(json.dumps(rows))
        options = ["--out", tmp_path / "out.jsonl", "--holdout", 1, "--overwrite"] if command == "convert" else []
        with (tmp_path / "printed").open("w") as printed, redirect_stdout(printed):
            tracemalloc.start()
            cli("data", command, path, *options)
            size = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return size

    assert peak(150) + 1_000_000 > peak(500)  # The larger file has 7 MB more.


def test_a_column_mapping_beats_the_usual_names(cli, tmp_path):
    rows = [{"Body": "no", "question_text": "no", "answerKey": "no", "Die Frage": "Q", "meta": {"Gold": ["007", "7"]}}]
    columns = {"question": "die frage", "answer": "meta.gold.0"}
    for path in (write_rows(tmp_path / "a.jsonl", rows), write_table(tmp_path / "a.csv", rows)):
        assert [
            (problem.question, problem.answers) for problem in Source(path=str(path), columns=columns).problems()
        ] == [("Q", ("007",))]
    (tmp_path / "b.csv").write_text("Blatt 1;\nFrage;Antwort\nQ;1\n")
    show = ["data", "show", tmp_path / "b.csv", "--columns"]
    assert json.loads(cli(*show, "question=Frage,answer=Antwort")) == {"id": "0", "question": "Q", "answer": "1"}
    assert "line 3: the column mapping names 'antwrt'" in cli(*show, "question=Frage,answer=Antwrt", ok=False)
    assert "did you mean 'answer'" in cli(*show, "question=Frage,anwser=Antwort", ok=False)
    assert "--columns: expected NAME=NAME" in cli(*show, "Frage", ok=False)


@pytest.mark.parametrize(
    ("values", "answers"),
    [
        ({"answer": '["a", "b"]'}, ("a", "b")),
        ({"answer": "['a', \"b's\"]"}, ("a", "b's")),
        ({"answer": "['a' 'b c'\n \"d' 'e\"]"}, ("a", "b c", "d' 'e")),
        ({"answer": ["－１２．５", "１２.５", "2²"]}, ("-12.5", "12.5", "2²")),
        ({"answer": "[1, 2]"}, ("[1, 2]",)),
        ({"answer": [1, 2.0, "03", Decimal("4.50")]}, ("1", "2", "03", "4.5")),
        ({"answer": "a", "answer_aliases": "['bc']"}, ("a", "bc")),
        ({"answer": "a", "answer_aliases": "[]"}, ("a",)),
        ({"answers": {"text": ["a"], "answer_start": [0]}}, ("a",)),
    ],
)
def test_lists_of_answers(values, answers):
    assert problem(question="Q", **values) == ("Q", answers)


@pytest.mark.parametrize(
    "options",
    [
        {"choices": "['x', 'y']"},
        {"options": '{"A": "x", "B": "y", "C": null}'},
        {"choices": [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}]},
        {"options": "A. x\nB. y"},
        {"A": "x", "B": "y", "C": ""},
    ],
)
def test_options_reach_the_question(options):
    assert problem(question="Q", answer="B", **options) == ("Q\nA. x\nB. y", ("B",))


@pytest.mark.parametrize(
    ("delimiter", "cells", "answers"),
    [
        (
            ";",
            ["12.000", "1.250,5", "1,250", "-0,5", "007", "1, 2"],
            ["12000", "1250.5", "1.250", "-0.5", "007", "1, 2"],
        ),
        (";", ["3.142", "2.5", "1,250", "2,3"], ["3.142", "2.5", "1,250", "2,3"]),
        (";", ["1\u00a0250,5", "12\u202f000"], ["1250.5", "12000"]),
        ("\t", ["2,3", "12\u00a0000.5", '="007"', "['N/A']"], ["2,3", "12000.5", "007", "N/A"]),
    ],
)
def test_numbers_as_spreadsheets_write_them(tmp_path, delimiter, cells, answers):
    (tmp_path / "a.csv").write_text(f"question{delimiter}answer\n" + "".join(f"Q{delimiter}{cell}\n" for cell in cells))
    assert [problem.answers[0] for problem in Source(path=str(tmp_path / "a.csv")).problems()] == answers


def test_a_number_that_could_be_read_either_way_earns_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    (tmp_path / "a.csv").write_text("question;answer\nQ;1,250\n")
    assert Source(path=str(tmp_path / "a.csv")).problems()[0].answers == ("1,250",)
    assert "a.csv, line 2: nothing shows whether" in caplog.text


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "a.csv"), ("utf-16", "a.txt"), ("utf-8-sig", "a.csv")])
def test_a_table_as_excel_saves_it(cli, tmp_path, logged, encoding, name):
    (tmp_path / name).write_bytes("question;answer\r\n“Café” for 3 €?;Müller\r\n".encode(encoding))
    assert json.loads(cli("data", "show", tmp_path / name)) == {
        "id": "0",
        "question": "“Café” for 3 €?",
        "answer": "Müller",
    }
    assert ("read as Windows-1252" in logged.text) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("encoding", "question"),
    [("cp1251", "Сколько будет два плюс два?"), ("gbk", "二加二等于几？"), ("shift_jis", "二足す二はいくつですか？")],
)
def test_a_table_in_another_code_page(tmp_path, encoding, question):
    (tmp_path / "a.csv").write_bytes(f"question,answer\r\n{question},4\r\n".encode(encoding))
    assert [row.values["question"] for row in read_rows(tmp_path / "a.csv")] == [question]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_one_bad_byte_in_json_is_refused_with_its_line(cli, tmp_path, name):
    row = '{"question": "Zoë?", "answer": "1"}\n'
    (tmp_path / name).write_bytes(row.encode() * 200 + row.encode("cp1252"))
    assert "line 201: not text in utf-8" in cli("data", "show", tmp_path / name, ok=False)


def test_verls_layouts(tmp_path):
    prompt = [{"role": "system", "content": "S"}, {"role": "user", "content": "In the prompt"}]
    row = {"prompt": prompt, "reward_model": {"ground_truth": {"target": ["a", "b"]}}, "extra_info": {"index": 4}}
    rows = [row | {"question": None}, row | {"question": "On top"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [problem.record() for problem in Source(path=str(tmp_path / "a.parquet")).problems()] == [
        {"id": "4", "system": "S", "question": question, "answer": ["a", "b"]}
        for question in ("In the prompt", "On top")
    ]


def test_trajectories_in_a_table_or_in_parquet(cli, tmp_path):
    rows = [sum_row(1, 2), sum_row(3, 4)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    clean = cli("data", "show", write_rows(tmp_path / "a.jsonl", rows))
    assert cli("data", "show", write_table(tmp_path / "a.csv", rows)) == clean
    assert cli("data", "show", tmp_path / "a.parquet") == clean
    renamed = [{"Problem": f" {row.pop('question')} ", **row} for row in rows]
    assert cli("data", "show", write_rows(tmp_path / "b.jsonl", renamed)) == clean
