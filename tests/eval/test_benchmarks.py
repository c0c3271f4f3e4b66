"""These tests cover the benchmarks' adapters, and the scoring that is each benchmark's own."""

import json
import shutil
from collections import Counter
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval.tasks.benchmarks import BENCHMARKS, SUITES
from eval.tasks.grading import Grader
from eval.tasks.task import Selection, load_task, load_tasks
from hybridlink.data.io.readers import read_rows
from hybridlink.data.llm_judge import Judge, JudgeSettings
from hybridlink.errors import InputError
from rewards.scorers.extraction import prediction
from rewards.scorers.programs import ProgramRunner, Tests
from rewards.scorers.registry import score
from tests.support.mock_judge import mock_judge
from tests.support.tiny import EIGHT, SHARED, read_lines, write_rows
from tools.base import ToolUnavailable
from tools.settings import PythonSettings

needs_files = pytest.mark.skipif(not SHARED.exists(), reason="no benchmark files")
needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="no bubblewrap")
CODE = ["humaneval", "humanevalplus", "mbppplus"]


def task_of(name, rows, tmp_path):
    return load_task(name, str(write_rows(tmp_path / "rows.jsonl", rows)), None)


def gold_scores(task, shift=0):
    """Return each problem's score for the gold answer of the row `shift` further on."""
    grader, problems = Grader(task, PythonSettings()), task.problems
    form = "Here it is:\n```python\n%s\n```" if task.scorer == "code" else "<answer>\\boxed{%s}</answer>"
    outputs = [form % problem.answers[0] for problem in problems[shift:] + problems[:shift]]
    pairs = zip(problems, outputs, strict=True)
    return {problem.id: grader(problem, prediction(output, task.scorer)).score for problem, output in pairs}


@needs_files
@pytest.mark.parametrize("with_formulas", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gold_answers_score_full_marks_and_shifted_ones_chance(with_formulas):
    tasks = [task for task in load_tasks(["local"], str(SHARED), None) if task.name not in CODE]
    tasks += [load_task("math", str(SHARED / name / "train.jsonl.gz"), None) for name in ("mawps", "asdiv_a")]
    tasks.append(load_task("medqa", str(SHARED), None, part=Selection(split="test_300")))
    assert len(tasks) == 16
    for task in tasks:
        assert set(gold_scores(task).values()) == {1}, task.source
        if task.name == "math500" and not with_formulas:  # Unequal formulas take Math-Verify half a minute.
            continue
        low, high = (0.18, 0.32) if task.scorer == "choice" else (0, 0.06)
        assert low <= fmean(gold_scores(task, shift=1).values()) < high, task.source


@needs_files
@pytest.mark.parametrize(("name", "column"), [("gsm8k", "answer"), ("math500", "solution")])
def test_the_makers_worked_solutions_score_full_marks(name, column):
    rows, problems = read_rows(SHARED / name / "test.jsonl.gz"), load_task(name, str(SHARED), None).problems
    for row, problem in zip(rows, problems, strict=True):
        assert score(prediction(row.values[column], "math"), problem.answers, "math") == 1, problem.id


@needs_files
@needs_bubblewrap
@pytest.mark.parametrize("name", CODE)
@pytest.mark.parametrize("limit", [3, pytest.param(None, marks=pytest.mark.slow)])
def test_reference_solutions_pass_and_shifted_ones_fail(name, limit):
    task = load_task(name, str(SHARED), limit)
    assert [problem for problem, passed in gold_scores(task).items() if not passed] == []
    assert not any(gold_scores(task, shift=1).values())


@needs_files
@needs_bubblewrap
@pytest.mark.parametrize(
    ("name", "number", "function"), [("humanevalplus", "HumanEval/32", "find_zero"), ("mbppplus", "737", "check_str")]
)
def test_faulty_published_tests_are_repaired(name, number, function):
    task = load_task(name, str(SHARED), None)
    problem, grader = next(own for own in task.problems if own.id == number), Grader(task, PythonSettings())
    assert [grader(problem, code).score for code in (problem.answers[0], f"def {function}(x): return True")] == [1, 0]


def test_gpqa_shuffles_its_options_the_same_way_each_time(tmp_path):
    wrong = {f"Incorrect Answer {number}": f"wrong {number}\n" for number in (1, 2, 3)}
    rows = [{"Question": f"Which {number}?", "Correct Answer": "right", **wrong} for number in range(200)]
    problems = task_of("gpqa", rows, tmp_path).problems
    assert all(
        f"\n{problem.answers[0]}. right" in problem.question and problem.question.count("\n") == 4
        for problem in problems
    )
    assert min(Counter(problem.answers[0] for problem in problems)[letter] for letter in "ABCD") > 30
    assert task_of("gpqa", rows[7:8], tmp_path).problems[0].question == problems[7].question


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        (
            "arc_easy",
            [{"question": "Q", "choices": {"text": ["2", "1"], "label": ["1", "2"]}, "answerKey": "2"}],
            ("Q\nA. 2\nB. 1", "B"),
        ),
        (
            "medqa",
            [{"question": "Q\nA. A virus\nB. A\n\nA. A virus\nB. A", "options": ["A. A virus", "B. A"], "answer": "A"}],
            ("Q\nA. A virus\nB. A", "B"),
        ),
        (
            "gaia",
            [
                {"task_id": "a", "Question": "See the file", "Final answer": "1", "file_name": "a.xlsx"},
                {"task_id": "b", "Question": "Q", "Final answer": "2", "file_name": ""},
            ],
            ("Q", "2"),
        ),
        (
            "hle",
            [
                {"question": "See", "answer": "1", "image": "data:image/png"},
                {"question": "Q", "answer": "2", "image": ""},
            ],
            ("Q", "2"),
        ),
        ("deepsearchqa", [{"problem": "Q", "answer": None, "answer_type": "Set Answer"}], ("Q", "None")),
        ("aime2026", [{"problem_idx": 1, "problem": "Q", "answer": 7}], ("Q", "7")),
    ],
)
def test_adapters(name, rows, expected, tmp_path):
    assert [(problem.question, *problem.answers) for problem in task_of(name, rows, tmp_path).problems] == [expected]


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("gaia", {"Question": "Q", "Final answer": "?"}, "line 1: GAIA's test split has no answers"),
        ("hle", {"question": "Q", "answer": "1", "image": "x"}, "every row needs an image"),
        ("humaneval", {"prompt": "def f():", "entry_point": "f"}, "line 1: no test"),
        ("medqa", {"question": "Q", "options": ["x", "y"], "answer": "z"}, "line 1: the answer 'z' is not among"),
        ("choice", {"question": "Q", "answer": "Paris"}, "line 1: the answer to a choice should be a letter"),
    ],
)
def test_rows_that_cannot_be_scored_are_refused(name, row, message, tmp_path):
    with pytest.raises(InputError, match=message):
        task_of(name, [row], tmp_path)


def test_a_gated_set_says_how_to_get_access(monkeypatch):
    from datasets.exceptions import DatasetNotFoundError

    def refuse(name, config, split, **_):
        assert (config, split) == ("gpqa_diamond", "train")
        raise DatasetNotFoundError(f"Dataset '{name}' is a gated dataset on the Hub.")

    monkeypatch.setattr("datasets.load_dataset", refuse)
    with pytest.raises(InputError, match=r"accept its terms at \S+/Idavidrein/gpqa, then set HF_TOKEN"):
        load_task("gpqa", None, None)


def test_a_folder_serves_a_suite(cli, trained, tmp_path):
    assert {name for suite in SUITES.values() for name in suite.split()} <= BENCHMARKS.keys()
    for file, rows in [("gsm8k/test", EIGHT[:2]), ("gsm8k/train", EIGHT), ("seal0/validation", EIGHT[:3])]:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        write_rows(tmp_path / f"{file}.jsonl", rows)
    command = ["eval", "--model", trained, "--data", tmp_path, "--task"]
    printed = cli(*command, "local,gsm8k", "--out", tmp_path / "out")
    results = json.loads((tmp_path / "out" / "summary.json").read_text())["results"]
    assert [(row["task"], row["n"], row["fallback"]) for row in results] == [("gsm8k", 2, False), ("seal0", 3, True)]
    assert "F1 (fallback)" in printed and "| seal0 (fallback) | 100.0%" in printed and "| mean " in printed
    assert "no file such as seal_hard/test.jsonl" in cli(*command, "sealqa", ok=False)
    assert "did you mean 'latentmas'" in cli(*command, "latentmass", ok=False)


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        ("$1,250", "1250", 1),
        ("17\\%", "17.0", 1),
        ("17 km", "17", 0),
        ("1.5", "15", 0),
        ("\\text{Sea Gull}.", "seagull", 1),
        ("the seagull", "seagull", 0),
        ("a;B, 3.0", "A, b, 3", 1),
        ("b, a", "a, b", 0),
        ("a, b, c", "a, b", 0),
        ("a-b, c", "ab, c", 0),
        ("+", "-", 0),
    ],
)
def test_quasi_exact_match(answer, gold, expected):
    assert score(prediction(f"\\boxed{{{answer}}}", "exact"), [gold], "exact") == expected


@given(st.text(min_size=1).filter(str.strip), st.text(), st.sampled_from(["qa", "exact"]))
def test_text_scorers_accept_the_gold_answer_and_stay_in_range(gold, other, kind):
    assert score(gold, [other, gold], kind) == 1 and 0 <= score(other, [gold], kind) <= 1


@pytest.mark.parametrize(
    ("output", "program"),
    [
        ("```python\ndef f(): 1\n```\nUse it so:\n```python\nf()\n```", "def f(): 1\n"),
        ("<think>```python\ndef g(): 1\n```</think>```\ndef f(): 2\n```", "def f(): 2\n"),
        ("1. Write:\n   ```py\n   def f():\n       1\n   ```", "def f():\n    1\n"),
        ("<answer>```python\n    return 1\n```</answer>", "    return 1\n"),
        ("def f():\n    1", "def f():\n    1"),
        ("```python\ndef f():", None),
        ("<python>\ndef f(): 1\n</python>", None),
    ],
)
def test_which_program(output, program):
    assert prediction(output, "code") == program


@needs_bubblewrap
@pytest.mark.parametrize(
    ("program", "passes"),
    [
        ("def root(x):\n    return math.isqrt(x)", True),
        ("    return math.isqrt(x)", True),
        ("print('x' * 10**7)\ndef root(x): return 3\nif __name__ == '__main__': input()", True),
        ("def root(x): return 4", False),
        ("def root(x", False),
        ("import sys\nsys.exit(0)", False),
        ("import os\ndef root(x): os._exit(0)", False),
        ("import os\nprint('All tests passed', flush=True)\nos.write(3, b'passed')\nos._exit(0)", False),
        ("def root(x):\n    while True: pass", False),
    ],
)
def test_only_a_program_that_gets_through_its_tests_passes(program, passes):
    tests = Tests('import math\ndef root(x):\n    """The root."""\n', "assert root(9) == 3")
    assert ProgramRunner(PythonSettings(), (), 1 if "while" in program else 30).passes(program, tests) is passes


@needs_bubblewrap
def test_code_is_refused_where_a_right_program_could_not_pass(cli, trained, tmp_path):
    row = {"prompt": "P", "code": "def f(): 1", "test_list": ["assert f()"], "test": "assert f()"}
    options = ["--task", "mbppplus", "--data", write_rows(tmp_path / "a.jsonl", [row]), "--python.sandbox", "monty"]
    assert "--task mbppplus: its tests need CPython" in cli("eval", "--model", trained, *options, ok=False)
    with pytest.raises(ToolUnavailable, match="its tests import not_installed"):
        ProgramRunner(PythonSettings(), ("numpy", "not_installed"), 10)


def test_a_judge_replaces_the_fallback_and_its_failures_are_not_wrong_answers(cli, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "a-secret-key")
    data, out = write_rows(tmp_path / "a.jsonl", [row | {"answer": "words"} for row in EIGHT[:4]]), tmp_path / "out"
    command = ["eval", "--model", trained, "--task", "judged", "--data", data, "--out", out]
    verdicts = {"\\boxed{3}": 'So: {"correct": true}', "\\boxed{7}": '{"correct": false}', "\\boxed{6}": 500}
    verdicts["\\boxed{15}"] = "I cannot say."

    def result(*keys):
        return [json.loads((out / "summary.json").read_text())["results"][0][key] for key in keys]

    cli(*command)
    seconds = result("seconds")
    assert result("scorer", "fallback", "accuracy") == ["qa", True, 0]
    with mock_judge(lambda prompt: verdicts[json.loads(prompt.rpartition("\n")[2])["response"]]) as server:
        judged = [*command, "--judge.url", server.url, "--judge.model", "j", "--judge.retries", 1]
        assert "failed on 2 episodes" in cli(*judged, ok=False)
        assert result("scorer", "fallback", "accuracy", "wrong", "unscored") == ["judge:j", False, 0.25, 1, 2]
        verdicts = dict.fromkeys(verdicts, '{"correct": true}')
        cli(*judged)
        assert "as scored by judge:j" in cli(*command, ok=False)
    assert [row["score"] for row in read_lines(out / "episodes.jsonl")] == [1, 0, 1, 1] and result("seconds") == seconds
    assert [request["key"] for request in server.requests] == ["Bearer a-secret-key"] * (4 + 1 + 2)
    assert not any(b"a-secret-key" in path.read_bytes() for path in out.iterdir())


def test_a_set_answer_gets_f1_and_a_dead_judge_is_left_alone(tmp_path):
    task = task_of("deepsearchqa", [{"problem": "Q", "answer": "a, b, c"}], tmp_path)
    replies = iter([{"found": [True, True, False], "extra": ["d", "e"]}, {"found": [True] * 3, "extra": []}])
    with mock_judge(lambda prompt: json.dumps(reply) if (reply := next(replies, None)) else 503) as server:
        grader = Grader(task, PythonSettings(), judge=Judge(JudgeSettings(url=server.url, model="j", retries=0)))
        grades = [grader(task.problems[0], "a", "a") for _ in range(50)]
    assert grades[:2] == [(0, {"f1": pytest.approx(4 / 7)}), (1, {"f1": 1})]
    assert {grade.score for grade in grades[2:]} == {None} and len(server.requests) < 20
