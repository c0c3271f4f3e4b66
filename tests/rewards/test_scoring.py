import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewards.scorers.extraction import prediction, strict_prediction
from rewards.scorers.math_verifier import MathJudge
from rewards.scorers.registry import score
from tests.support.tiny import write_rows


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
    judge = MathJudge(seconds=2)
    assert not judge.equivalent("9^{9^{9^{9}}}! + x", "x + 7")
    assert judge.equivalent("\\sqrt{4}", "2")
    judge.close()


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
