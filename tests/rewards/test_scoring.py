import json
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridlink.errors import RunStopped
from rewards.scorers.extraction import prediction, strict_prediction
from rewards.scorers.math_verifier import MathVerifier
from rewards.scorers.registry import score
from tests.support.tiny import SHARED, write_rows


def verdict(output, gold, kind="math"):
    return score(prediction(output, kind), [gold], kind)


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("$12.00.", "12"),
        ("1,250", "1250"),
        ("1250", "1,250"),
        ("1{,}250", "1250"),
        ("\\$1,\\!250", "1250.0"),
        ("18.0", "18"),
        ("25", "025"),
        ("**7**", "7"),
        ("9", "9 (apples)"),
        ("\\text{12}", "12"),
        ("12 \\text{ cm}", "12"),
        ("0.30000000000000004", "0.3"),
        ("0.333333", "1/3"),
        ("\\frac{1}{2}", "0.5"),
        ("\\dfrac12", "\\frac{1}{2}"),
        ("−3", "-3"),
        ("-\\$3", "-3"),
        ("x = 4", "4"),
        ("2\\sqrt{2}", "\\sqrt{8}"),
        ("(x+1)^2", "x^2+2x+1"),
        ("50\\%", "50"),
        ("15\\mbox{ cm}^2\\,", "15"),
        ("90^\\circ", "90"),
        ("\\{2, 1\\}", "\\{1, 2\\}"),
        ("8", "So it is \\boxed{8}."),
    ],
)
def test_equal_answers(answer, gold):
    assert verdict(f"<answer>\\boxed{{{answer}}}</answer>", gold) == 1


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("4x-y+1=0", "x+2y-5=0"),
        ("1,250", "1"),
        ("\\frac{1}{2}", "1"),
        ("-3", "3"),
        ("0.33", "1/3"),
        ("2x", "2"),
        ("0.0000001", "0.0000002"),
        ("10^{-8}", "2 \\times 10^{-8}"),
        ("0", "10^{-9}"),
        ("2 million", "2"),
        ("3 or 4", "3"),
        ("3 or 4", "4"),
        ("1,2", "12"),
        ("(1, 2)", "(2, 1)"),
        ("[0, 1)", "[0, 1]"),
        ("12345678901234567891", "12345678901234567890"),
        ("1000000.5", "1000000"),
        ("2\\pi", "2"),
        ("1/0", "1"),
        ("", "0"),
        ("0", "x+2y-5=0"),
        ("2 sin", "2"),
    ],
)
def test_different_answers(answer, gold):
    assert verdict(f"\\boxed{{{answer}}}", gold) == 0


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("<think>\\boxed{5}</think>It is \\boxed{8}.", "8"),
        ("\\boxed{5}</think>So there are 8 left.", "8"),
        ("<think>so \\boxed{5}", None),
        ("<python>print(5)</python><result>\\boxed{5}</result>", None),
        ("\\boxed{5} <answer>\\boxed{\\frac{1}{2}}</answer> \\boxed{6}", "\\frac{1}{2}"),
        ("\\boxed{5}, or rather \\boxed{\\frac{1}{", None),
        ("The answer is 12, since 3 boxes hold 4.", "12"),
        ("The answer is 3 * 4 = 12 apples.", "12"),
        ("So the answer is $\\frac{3}{4}$.", "\\frac{3}{4}"),
        ("She has 10-3 = 7, so pays $1,250.50.", "$1,250.50"),
        ("2 + 2 = 4\n#### 4", "4"),
        ("$12.00.", "$12.00"),
        ("I do not know.", None),
    ],
)
def test_which_answer(output, expected):
    assert prediction(output, "math") == expected


@pytest.mark.parametrize(
    ("output", "right", "wrong"),
    [
        (r"\boxed{t \neq \pm 7}", [r"$t \neq \pm 7$", r"\(t\neq\pm 7\).", r"$$t \neq \pm 7$$"], [r"$t \neq \pm 8$"]),
        (r"\boxed{2, 5}", ["$5$ and $2$", r"\boxed{2} or \boxed{5}", r"\boxed{2} cats. Also \boxed{5}"], ["2.5", "5"]),
        (r"\boxed{5}", ["The final answer is $5$."], [r"\boxed{2} and \boxed{5}", r"(a) \boxed{2}. Next, \boxed{5}"]),
        ("So the vertex lies at $(1, -4)$.", ["(1,-4)"], ["-4", "1"]),
        (r"We get \(x \geq 5\) for every $n$.", [r"x \ge 5"], ["5", "n"]),
        ("The area is\n\\[\n2\\sqrt{3}\n\\]\nin all.", [r"\sqrt{12}"], ["3"]),
        ("The answer is the point $(0, 2)$, since $y = 7$ fails.", ["(0,2)"], ["0", "7"]),
        ("Final answer: the area of $ABC$ is 6.", ["6"], ["ABC"]),
        ("Pens cost $3 and pads $4, so $7 in all.", ["7"], ["3", "4"]),
        ("With $x = 2$ she has 14 left.", ["14"], ["2"]),
        ("The zeros are $1$ and $6$.", ["6, 1"], ["6"]),
        ("The answer is 3 or 4.", ["3, 4"], ["3", "4"]),
        (r"Then $x = \boxed{9}$ and $y = \boxed{-2}$.", ["9, -2"], ["-2", "9"]),
        (r"\[\boxed{(1,2)} \quad \text{and} \quad \boxed{(2,1)}\]", ["(2,1), (1,2)"], ["(2,1)"]),
        (r"\boxed{1}, \boxed{250}", ["1, 250"], ["1250", "250"]),
        (r"\boxed{1} \boxed{2} \boxed{3}", ["1,2,3"], ["1", "3", "2, 3"]),
        (r"It may be \boxed{6}. Or perhaps it is \boxed{8}.", [], ["6", "8"]),
        (r"\boxed{3 \text{ or 4}}", [], ["3", "4"]),
        (r"\boxed{2 \text{ million}}", [], ["2"]),
        (r"\boxed{6}, no wait, \boxed{8}", ["8"], ["6", "6, 8"]),
        (r"Each has \boxed{6}, so both have \boxed{12}.", ["12"], ["6"]),
        (r"We find \boxed{6}. Checking again gives \boxed{8}.", ["8"], ["6"]),
        (r"Interest: \boxed{25}. The final answer is $125$.", ["125"], ["25"]),
        (r"\boxed{8}, \boxed{8}", ["8"], []),
        (r"\boxed{\frac{1}{4}} or \boxed{0.25}", ["1/4"], ["4"]),
        (r"\boxed{\boxed{8}}", ["8"], []),
        (r"It is \fbox{$2\sqrt{5}$}.", [r"\sqrt{20}"], ["5"]),
        (r"It is $\boxed 2\sqrt{5}$ in 3 ways.", [r"\sqrt{20}"], ["2", "3"]),
        (r"It is \boxed 17, as 3 checks show.", ["17"], ["3"]),
        (r"\boxed{1 250 000}", ["1250000", r"1\,250\,000"], ["0"]),
        ("She pays 12\u202f500 euros.", ["12500"], ["500"]),
        (r"\boxed{\frac{12 000}{7}}", ["12000/7"], ["0"]),
        (r"\boxed{0,125}", [], ["125"]),
    ],
)
def test_what_an_output_answers_and_what_it_does_not(output, right, wrong):
    assert [gold for gold in right + wrong if verdict(output, gold)] == right


def test_a_reward_takes_a_list_of_boxes_as_one_answer():
    listed = strict_prediction(r"<answer>\boxed{2} or \boxed{3}</answer>")
    assert [score(listed, [gold], "math") for gold in ("2", "3", "3, 2")] == [0, 0, 1]
    assert score(strict_prediction(r"<answer>\boxed{A}, \boxed{B}</answer>"), ["B"], "choice") == 0


@pytest.mark.parametrize("gap", [" ", ", ", " or ", " and ", "\n\n", ". Or ", " = ", r" \approx ", "/", r" \pm "])
@pytest.mark.parametrize("form", [r"\boxed{3}%s\boxed{7}", r"\boxed{3%s7}", "The answer is $3$%s$7$"])
def test_two_guesses_never_earn_both_answers(form, gap):
    for answer in (prediction(form % gap, "math"), strict_prediction(form % gap)):
        assert score(answer, ["3"], "math") + score(answer, ["7"], "math") <= 1


@pytest.mark.skipif(not (SHARED.parent / "cases").exists(), reason="no collection of cases")
@pytest.mark.parametrize(
    ("name", "kind", "scores"),
    [
        *((name, "math", [1]) for name in ("dollar-gold", "several-boxes", "other-boxes", "spaced-thousands")),
        ("formula-in-sentence", "math", [1, 0]),
        *((name, "choice", [1]) for name in ("box-before-letter", "letter-in-prose")),
    ],
)
def test_collected_cases(cli, name, kind, scores):
    printed = cli("score", "--kind", kind, SHARED.parent / "cases" / f"{name}.jsonl")
    assert [json.loads(line)["score"] for line in printed.splitlines()] == scores


def test_a_reward_needs_a_box():
    assert strict_prediction("<think>\\boxed{5}</think><answer>\\boxed{8}</answer>") == "8"
    assert strict_prediction("\\boxed{5}<answer>5</answer>") is strict_prediction("The answer is 5") is None


@pytest.mark.parametrize(
    ("output", "letter"),
    [
        ("The answer is B, since A fails and I checked", "B"),
        ("\\boxed{\\text{A}}", "A"),
        ("\\boxed{(c)}", "C"),
        ("Answer: **D**", "D"),
        ("A is wrong. The answer is (E) iron.", "E"),
        ("B. Paris", "B"),
        ("The correct option is D.", "D"),
        ("b", "B"),
        ("The answer is a mammal.", None),
        ("A cat sat.", None),
        ("I think so.", None),
        ("The answer is A or B.", None),
        ("<think>The answer is A</think>The answer is option C.", "C"),
        ("A is wrong and so is C", None),
        ("That makes \\boxed{12} grams, so the answer is (B).", "B"),
        ("\\boxed{12}, \\boxed{B}", "B"),
        ("\\boxed{12}", None),
        ("\\boxed{A} or \\boxed{B}", None),
        ("\\boxed{A}, no wait, \\boxed{B}", "B"),
        ("The answer is most likely D, as iron rusts.", "D"),
        ("The answer must be A.", "A"),
        ("The answer, therefore, is B", "B"),
        ("Since ice floats, C is the correct answer.", "C"),
        ("Since ice floats, I would choose (A).", "A"),
        ("The answer is clearly not C.", None),
        ("The answer is probably C, or maybe D.", None),
        ("So either B or C is correct.", None),
    ],
)
def test_choice_letters(output, letter):
    assert prediction(output, "choice") == letter


def test_token_f1():
    assert verdict("\\boxed{the Eiffel Tower!}", "Eiffel tower", "qa") == 1
    assert verdict("<answer>tower of London</answer>", "Eiffel Tower", "qa") == pytest.approx(0.4)
    assert verdict("\\boxed{\\mathrm{Paris}}", "Paris", "qa") == 1
    assert verdict("yes it is", "yes", "qa") == 0
    assert score("NYC", ["New York", "NYC"], "qa") == 1


def test_math_verify_works_in_a_worker_thread():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(verdict, ["\\boxed{2}", "\\boxed{\\sqrt{4}}", "\\boxed{\\sqrt{5}}"], ["2"] * 3)) == [
            1,
            1,
            0,
        ]


def test_a_costly_answer_is_wrong_and_later_ones_are_unaffected():
    verifier = MathVerifier(seconds=2)
    assert not verifier.equivalent("9^{9^{9^{9}}}! + x", "x + 7")
    assert verifier.equivalent("\\sqrt{4}", "2")


def test_a_worker_that_was_killed_while_idle_marks_no_answer_wrong():
    before, verifier = set(psutil.Process().children()), MathVerifier()
    assert verifier.equivalent("\\sqrt{4}", "2")
    (worker,) = set(psutil.Process().children()) - before
    worker.kill()
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    assert verifier.equivalent("\\sqrt{9}", "3")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise ImportError('no grammar')", "no grammar"),
        ("LatexExtractionConfig = dict\nparse = verify = lambda *_: []", "cannot parse x"),
    ],
)
def test_a_broken_math_verify_stops_the_run_and_says_why(tmp_path, monkeypatch, source, reason):
    (tmp_path / "math_verify.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RunStopped, match=f"Math-Verify did not start.*{reason}"):
        MathVerifier().equivalent("\\sqrt{4}", "2")


def test_an_answer_is_never_executed(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    assert [score(answer, ["x"], "math") for answer in (code, f"\\text{{{code}}}", f"1 + {code}")] == [0, 0, 0]
    assert not (tmp_path / "ran").exists()


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "{}.0", "**{}**", "{}.", "{} apples", "${:,}$"]))
def test_decoration_changes_no_verdict(number, style):
    for output in ("\\boxed{%s}", "The answer is %s", "<answer>%s</answer>"):
        assert verdict(output % style.format(number), str(number)) == 1
        assert verdict(output % style.format(number), str(number + 1)) == 0


@given(
    st.lists(
        st.sampled_from(["\\boxed{", "}", "{", "<answer>", "</answer>", "</think>", "\\", "1", "answer is "])
        | st.text(max_size=3)
    )
)
def test_extraction_takes_any_text(pieces):
    assert all(prediction("".join(pieces), kind) != "" for kind in ("math", "choice", "qa"))


def test_the_score_command(cli, tmp_path):
    rows = [{"output": "\\boxed{2}", "answer": 2.0}, {"output": "", "answer": "2"}, {"output": "0", "answer": [3, 0]}]
    printed = cli("score", "--kind", "math", write_rows(tmp_path / "rows.jsonl", rows))
    assert [json.loads(line) for line in printed.splitlines()] == [{"score": 1}, {"score": 0}, {"score": 1}]
    assert "line 1: no answer" in cli("score", write_rows(tmp_path / "bad.jsonl", [{"output": "2"}]), ok=False)


def test_the_score_command_can_keep_a_tables_cells_as_typed(cli, tmp_path):
    (table := tmp_path / "rows.csv").write_text("output;answer\n\\boxed{5, 3};3,5\n")
    assert [json.loads(cli("score", table, "--decimals", mark))["score"] for mark in ("point", "comma")] == [1, 0]
