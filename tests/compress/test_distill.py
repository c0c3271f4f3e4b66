"""These tests run `hybridlink data distill` on a chat model that has never heard of HybridLink."""

import pytest

from eval.tasks.grading import Grader
from eval.tasks.task import Task
from hybridlink.config.generation import Span
from hybridlink.data.problems import Problem
from hybridlink.episode import Episode, Text
from hybridlink.training.sft.examples import prepare
from hybridlink_compress.distill import judged, shortest
from hybridlink_compress.traces import label, trace_of
from tests.compress.conftest import PROBLEMS
from tests.support.sft import settings
from tests.support.tiny import read_lines, write_rows
from tools.settings import ToolSettings

OPTIONS = ["--instruction=", "--tools=python", "--python.sandbox=monty", "--samples=1", "--temperature=0", "--share=1"]
EXPECTED = [
    [
        {
            "assistant": "<think><latent>Plan: add.</latent> Run it.</think><python>print(1+2)</python>",
            "tool_result": "3",
        },
        {"assistant": "<think>It is \\boxed{3}</think><answer>\\boxed{3}</answer>"},
    ],
    [{"assistant": "<think><latent>Now check it again.</latent> So \\boxed{3}</think><answer>\\boxed{3}</answer>"}],
]


@pytest.fixture
def command(chat_model, tmp_path):
    problems = write_rows(tmp_path / "problems.jsonl", PROBLEMS)
    return ["data", "distill", problems, "--model", chat_model, *OPTIONS, "--budget=150", "--out", tmp_path / "o.jsonl"]


def test_the_right_episodes_become_trajectories_and_no_sample_is_lost(cli, command, chat_model, tmp_path):
    message = cli(*command, "--span.min-steps", 99, ok=False)
    assert "no step became latent" in message and "3 episodes: 2 right, 1 wrong" in message
    journal = tmp_path / ".o.jsonl.journal"
    whole = journal.read_text()
    cli(*command, "--limit", 1)
    assert journal.read_text() == whole and "pass --overwrite" in cli(*command, ok=False)
    journal.write_text(whole[:-9])  # The job was killed in the third problem's line.
    cli(*command, "--overwrite")
    rows = read_lines(tmp_path / "o.jsonl")
    assert [row["rounds"] for row in rows] == EXPECTED and len(journal.read_text().splitlines()) == 3
    assert [(row["question"], row["span_labels"]["source"]) for row in rows][1] == ("3 times 1", "model-labelled")
    data = prepare(settings(chat_model, tmp_path / "o.jsonl", tmp_path / "run"))
    assert data.agent_config.tools == ("python",) and all(data.examples[0][row].latent_steps for row in (0, 1))


OWN_CODE = """
class Sums:
    def reset(self, **row):
        self.calls = 0

    def python(self, code: str) -> str:
        'runs Python code and returns what it prints'
        self.calls += 1
        return "3"

def called(environments, **kwargs):
    return [float(env.calls) for env in environments]
"""


def test_an_environments_rewarded_episodes_become_chat_trajectories(cli, chat_model, tmp_path):
    (code := tmp_path / "mine.py").write_text(OWN_CODE)
    problems = write_rows(tmp_path / "problems.jsonl", [{"prompt": row["question"]} for row in PROBLEMS])
    own = ["--environment", f"{code}:Sums", "--reward-functions", f"{code}:called", "--environment-limits.processes=1"]
    options = ["--samples=1", "--temperature=0", "--budget=150"]
    cli("data", "distill", problems, "--model", chat_model, *own, *options, "--out", out := tmp_path / "o.jsonl")
    (row,) = read_lines(out)
    (turn,) = row["turns"]
    assert (row["format"], turn["question"], row["tools"][0]["function"]["name"]) == ("chat", "1 plus 2", "python")
    assert turn["rounds"][0] == {
        "assistant": "<think><latent>Plan: add.</latent></think> Run it.",
        "tool_calls": [{"name": "python", "arguments": {"code": "print(1+2)"}, "result": "3"}],
    }
    assert prepare(settings(chat_model, out, tmp_path / "run")).examples[0][0].latent_steps


def written(model, *pieces, end="eos"):
    """Build an episode of texts, each of which comes with the log-prob of all its tokens."""
    ids = [(token, logprob) for text, logprob in pieces for token in model.renderer.encode(text)]
    text = Text([token for token, _ in ids], "".join(text for text, _ in pieces), [logprob for _, logprob in ids])
    return Episode([model.renderer.prompt("Q", None), text], end)


def test_the_steps_that_the_model_was_surest_of_become_latent_and_decisions_stay_text(model):
    steps = [("<think>Hard é.", -2.0), (" Easy é.", -0.1), (" Wait here.", 0.0), (" Sure.", -0.2), (" Last.", 0.0)]
    episode = written(model, *steps, ("</think>All that again: 3", -1.0))
    trace = trace_of(Problem("0", "Q", ("3",)), episode, "3", model.renderer)
    assert trace["surprisals"] == pytest.approx([2, 0.1, 0, 0.2, 0])
    (row,) = label([trace], 0.5, Span(min_steps=1), model.renderer, "m")
    thought = "Hard é.<latent> Easy é.</latent> Wait here.<latent> Sure.</latent> Last."
    assert row["rounds"] == [{"assistant": f"<think>{thought}</think><answer>3</answer>"}]


def test_a_program_is_not_written_twice(model):
    program = "```python\ndef f(): pass\n```"
    trace = trace_of(Problem("0", "Q", ("",)), written(model, (f"Plan.\n{program}", 0.0)), program, model.renderer)
    assert trace["row"]["rounds"] == [{"assistant": f"<think>Plan.</think><answer>{program}</answer>"}]


def test_the_shortest_right_episodes_that_differ_are_kept(model):
    problem = Problem("0", "Q", ("3",))
    texts = ("First. Then. So 3", "4", "So 3", "So 3", "Then. So 3")
    episodes = [*(written(model, (text, 0.0)) for text in texts), written(model, ("\\boxed{3}", 0.0), end="budget")]
    grader = Grader(Task("math", "math", [problem]), ToolSettings().python)
    found = [judged(problem, episode, grader, "math", model.renderer) for episode in episodes]
    assert [record["verdict"] for record in found] == ["right", "wrong", "right", "right", "right", "cut off"]
    assert [trace["row"]["rounds"][0]["assistant"].partition("</")[0] for trace in shortest(found, 2)] == [
        "<think>So 3",
        "<think>Then. So 3",
    ]


def test_bad_input_is_refused_and_nothing_is_written(cli, base, tmp_path):
    problems = write_rows(tmp_path / "problems.jsonl", PROBLEMS)
    command = ["data", "distill", problems, "--model", base, "--budget", 2, "--out"]
    assert "12 episodes: 1" in cli(*command, tmp_path / "o.jsonl", ok=False) and not (tmp_path / "o.jsonl").exists()
    assert "would replace the input" in cli(*command, problems, ok=False) and read_lines(problems) == PROBLEMS
    assert "--samples 1" in cli(*command, tmp_path / "o.jsonl", "--temperature", 0, ok=False)
    turns = [{"role": role, "content": "Q"} for role in ("user", "assistant", "user")]
    write_rows(problems, [{"prompt": turns, "answer": "3"}])
    assert "earlier turns" in cli(*command, tmp_path / "o.jsonl", ok=False)


def test_the_split_that_eval_scores_is_never_trained_on(cli, base, tmp_path):
    (tmp_path / "gsm8k").mkdir()
    write_rows(tmp_path / "gsm8k" / "test.jsonl", PROBLEMS)
    rest = ["--model", base, "--out", tmp_path / "out"]
    for data, task in (["HuggingFaceH4/aime_2024"], "aime2024"), ([tmp_path, "--task=gsm8k", "--split=test"], "gsm8k"):
        for command in (["data", "distill"], ["compress", "--data"]):
            assert f"is what `eval --task {task}` scores" in cli(*command, *data, *rest, ok=False)
