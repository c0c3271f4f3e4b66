"""No problem is misread in silence, and training goes past the odd bad row."""

import json

import pytest

from eval.runner.methods import attempt
from eval.tasks.task import load_task
from hybridlink.config.loader import load_config
from hybridlink.data.sources import Source
from hybridlink.errors import InputError
from hybridlink.training.rl.config import RLConfig
from rollout.envs.base import ToolEnvironment
from rollout.loading import make_engine
from rollout.options import Generation
from tests.support.tiny import sum_row, write_rows
from tools.settings import PythonSettings

GOOD = {"question": "Q?", "answer": "7"}


@pytest.fixture
def show(cli, tmp_path):
    def run(content, *options, name="a.csv", ok=True):
        path = tmp_path / name
        path.write_text(content) if isinstance(content, str) else (path := write_rows(tmp_path / "a.jsonl", content))
        printed = cli("data", "show", path, *options, ok=ok)
        return [json.loads(line)["answer"] for line in printed.splitlines()] if ok else printed

    return run


def test_the_final_answer_comes_before_the_solution(show):
    assert show([{"question": "Q?", "solution": ["As was claimed."], "final_answer": ["4"]}]) == ["4"]


@pytest.mark.parametrize(
    ("choices", "answer", "read"),
    [
        (["oak", "ash"], 0, "A"),
        (["oak", "ash"], "1", "B"),
        (["1", "2", "3"], 1, "B"),
        (["1", "2", "3"], "1", "1"),
        ([1, 2, 3], 1, "1"),
        (["16", "18"], 18, "18"),
    ],
)
def test_an_options_index_becomes_its_letter_unless_it_is_the_option(show, choices, answer, read):
    assert show([{"question": "Q?", "choices": choices, "answer": answer}]) == [read]


def test_an_index_that_fits_no_option_or_two_is_refused(show):
    assert "counted from 0" in show([{"question": "Q?", "choices": ["oak", "ash"], "answer": 2}], ok=False)
    assert "line 2: the answer 1 may be an option" in show("question,choices,answer\nQ?,\"['1', '2']\",1\n", ok=False)


def test_an_empty_option_takes_no_other_with_it(cli, show, tmp_path):
    assert show("question,A,B,C,answer\nQ?,,oak,ash,(B)\n") == ["(B)"]
    assert json.loads(cli("data", "show", tmp_path / "a.csv"))["question"] == "Q?\nB. oak\nC. ash"
    assert "line 2: the answer is A, but that option is empty" in show("question,A,B,answer\nQ?,,oak,A\n", ok=False)


def test_training_and_evaluation_agree_on_a_choice(tmp_path, logged):
    path = str(write_rows(tmp_path / "a.jsonl", [{"question": "Q?", "choices": ["oak", "ash"], "answer": 1}]))
    (problem,) = Source(path=path, scorer="choice").problems()
    assert (problem.answers, [problem]) == (("B",), load_task("choice", path, None).problems)
    assert "line 1: an answer that is a number is taken as its option's index" in logged.text
    path = str(write_rows(tmp_path / "b.jsonl", [{"question": "Q? A. oak B. ash", "answer": 1}]))
    for read in (Source(path=path, scorer="choice").problems, lambda: load_task("choice", path, None)):
        with pytest.raises(InputError, match="line 1: the answer to a choice should be a letter, not '1'"):
            read()


def test_score_refuses_a_gold_that_evaluation_refuses(cli, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"output": "Paris", "answer": "Paris"}])
    assert "line 1: the answer to a choice should be a letter" in cli("score", "--kind", "choice", path, ok=False)


def test_prose_is_no_gold_for_the_math_scorer(tmp_path):
    prose = "Three socks may all differ, so one more must repeat a colour, as was claimed."
    path = str(write_rows(tmp_path / "a.jsonl", [{"question": "Q?", "solution": prose}]))
    for read in (Source(path=path).problems, lambda: load_task("math", path, None)):
        with pytest.raises(InputError, match=r"line 1: the answer .* is prose"):
            read()
    assert Source(path=path, scorer="qa").problems()[0].answers == (prose,)


@pytest.mark.parametrize(("method", "chosen"), [("baseline", None), ("text", None), ("text", "Be brief.")])
def test_a_rows_system_message_reaches_the_model_unless_one_is_chosen(model, tmp_path, method, chosen):
    prompt = [{"role": "system", "content": "Customer 77."}, {"role": "user", "content": "Q?"}]
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": prompt, "reward_model": {"ground_truth": "x"}}])
    options = Generation(system_prompt=chosen, budget=1)
    ((_, episode),) = attempt(
        make_engine(model), ToolEnvironment(), method, load_task("qa", str(path), None), [0], options
    )
    seen = model.renderer.decode(episode.segments[0].ids)
    assert ("Customer 77." in seen, "Be brief." in seen) == (not chosen, bool(chosen))


def test_a_prompt_may_have_earlier_turns_and_ends_with_the_users(show, cli, tmp_path):
    for column, roles in [("prompt", ["user", "assistant", "user"]), ("messages", ["assistant", "user"])]:
        prompt = [{"role": role, "content": f"Turn {number}"} for number, role in enumerate(roles)]
        row = {column: [{"role": "system", "content": "S"}, *prompt], "answer": "x"}
        problem = json.loads(cli("data", "show", write_rows(tmp_path / "turns.jsonl", [row])))
        assert (problem["system"], problem["history"], problem["question"]) == ("S", prompt[:-1], prompt[-1]["content"])
    assert "ends with a user message" in show([{"prompt": prompt[::-1], "answer": "x"}], ok=False)


def test_a_guessed_decimal_comma_is_announced_and_can_be_overruled(show, logged):
    table = "question;answer\nRoots?;3,5\nQuarters?;1.250\n"
    assert show(table, "--decimals", "point") == ["3,5", "1.250"]
    assert show(table.replace(";", "\t"), "--decimals", "comma") == ["3.5", "1250"]
    assert not logged.messages
    assert show(table) == ["3.5", "1250"]
    (warning,) = logged.messages
    assert "line 2: commas are taken as decimal" in warning and "--decimals point" in warning


def test_what_a_spreadsheet_may_have_added_is_pointed_out(show, logged):
    assert show("question\tanswer\nQ?\t1,250\nQ?\t3,5\nQ?\t(5)\n") == ["1,250", "3,5", "(5)"]
    assert [message.partition(", ")[2][:29] for message in logged.messages] == [
        "line 3: an answer such as 3,5",
        "line 4: an answer such as (5)",
    ]
    assert "line 3: 'Total' is a spreadsheet's sum" in show("question,answer\nQ?,1\nTotal,1\n", ok=False)


@pytest.mark.parametrize("row", ["Total,7", ",-"])
def test_a_row_of_sums_or_units_is_not_scored_in_silence(cli, tmp_path, logged, row):
    (tmp_path / "a.csv").write_text(f"output,answer\nSeven,7\n{row}\n")
    cli("score", "--kind", "qa", tmp_path / "a.csv")
    assert "line 3: this looks like a spreadsheet's row" in logged.text


def test_rows_between_two_stray_quotes_are_not_merged_in_silence(show, logged):
    assert show('question,answer\n"A=(1,2)\nB=(3,4)\nAB?",1\n"If a, b\nand c, d\nthen?",2\n') == ["1", "2"]
    assert not logged.messages
    assert "line 3: a quoted cell runs over" in show('question,answer\nQ,0\n"Go,1\nQ,2\nA pipe of 6",3\n', ok=False)
    show('question,answer\n"Go,1\nA pipe of 6",2\n')
    assert "line 2: a quoted cell runs over" in logged.text


@pytest.mark.parametrize(
    ("name", "content", "lost"),
    [
        ("a.jsonl", r'{"question": "\frac{1}{2}?", "answer": "1"}', True),
        ("a.jsonl", r'{"question": "2 \times 3?", "answer": "1"}', True),
        ("a.jsonl", r'{"question": "Q?", "answer": "1", "rounds": [{"assistant": "\boxed{1}"}]}', True),
        ("a.jsonl", r'{"question": "Q?", "answer": "\frac{4}{2}"}', True),
        ("a.jsonl", r'{"question": "Q?", "answer": "\boldsymbol{x}"}', True),
        ("a.jsonl", r'{"question": "A page ends.\fracial is the next word.", "answer": "1"}', False),
        ("a.csv", "question,answer\nQ?,['1 \\times 2']", True),
        ("a.jsonl", r'{"question": "\\frac{1}{2}?\n\textend(a)\n\ttime()\r\nright", "answer": "1"}', False),
    ],
)
def test_latex_that_lost_its_backslash_is_refused(show, name, content, lost):
    assert ("control character" in show(content, name=name, ok=not lost)) == lost


@pytest.mark.parametrize(
    "bad",
    [
        '{"question": "Q?"}',
        '{"question": "cut sho',
        '{"question": "Q?",',
        "[1]",
        "null",
        "text",
        '{"a": 1, "a": 2}',
        '{"task": 1}',
    ],
)
def test_training_drops_and_counts_the_odd_unusable_row(tmp_path, logged, bad):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join([json.dumps(GOOD)] * 2 + [bad] + [json.dumps(GOOD)] * 17 + [bad]))
    problems = Source(path=str(path), columns={"question": "question"}).problems()
    assert [problem.id for problem in problems] == [str(number) for number in range(20) if number != 2]
    assert f"2 of 21 rows are unusable and dropped. The first: {path}, line 3: " in logged.text
    with pytest.raises(
        InputError, match=r"line 3: .*2 of 21 rows are unusable, and `max_unusable` allows a share of 0"
    ):
        Source(path=str(path), max_unusable=0).problems()


def test_trajectories_and_tables_are_read_with_the_same_tolerance(tmp_path, logged):
    rows = [sum_row(1, 2)] * 9 + [{"question": "Q?", "rounds": [{"assistant": "<latent>a"}]}]
    assert len(Source(path=str(write_rows(tmp_path / "a.jsonl", rows))).trajectories(PythonSettings())) == 9
    assert "a.jsonl, line 10, round 1: <latent> outside a think block" in logged.text
    with pytest.raises(InputError, match="1 of 9 rows are unusable"):
        Source(path=str(write_rows(tmp_path / "b.jsonl", rows[1:]))).trajectories(PythonSettings())
    (tmp_path / "a.csv").write_text("question,answer\nOne, two,3\n" + "Q?,7\n" * 9)
    assert len(Source(path=str(tmp_path / "a.csv")).problems()) == 9


def test_a_damaged_file_is_never_taken_for_one_bad_row(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(('{"question": "é", "answer": 7}\n' * 10_000).encode() * 4 + b"\xff")
    (tmp_path / "a.json").write_text(json.dumps([GOOD] * 50).replace("}]", "},{oops}]"))
    for name, message in [("a.jsonl", "line 40001: not text"), ("a.json", "not valid JSON")]:
        with pytest.raises(InputError, match=message):
            Source(path=str(tmp_path / name)).problems()


def test_a_raw_chat_log_is_the_problem_of_its_first_request(tmp_path):
    said = [
        ("system", "Be brief."),
        ("user", "Where is W1?"),
        ("assistant", "Here."),
        ("user", "Oh."),
        ("assistant", "Bye."),
    ]
    row = {"messages": [{"role": role, "content": content} for role, content in said]}
    source = Source(path=str(write_rows(tmp_path / "log.jsonl", [row])))
    for (problem,) in (source.problems_for_functions(), source.problems_for_environment()):
        assert (problem.system, problem.question, problem.history) == ("Be brief.", "Where is W1?", ())
    answered = Source(path=str(write_rows(tmp_path / "answered.jsonl", [row | {"answer": "4"}])))
    with pytest.raises(InputError, match="line 1: end the messages with the user message that the answer belongs to"):
        answered.problems()


def test_a_mixture_needs_all_weights_or_none():
    with pytest.raises(InputError, match="data: give a weight to every source or to none"):
        load_config(RLConfig, None, ["--model=m", "--output=o", "--data=[a, {path: b, weight: 2}]"])
