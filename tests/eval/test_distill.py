"""`hybridlink data distill`, on a chat model that has never heard of HybridLink."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from eval.distill.options import DistillOptions
from eval.distill.sampling import Distiller
from eval.distill.traces import label, trace_of
from eval.tasks.task import Task
from hybridlink.config.generation import Span
from hybridlink.data.problems import Problem
from hybridlink.data.toolbox import build_tools, tool_schemas
from hybridlink.episode import Episode, Text
from hybridlink.model.checkpoint import load_model
from hybridlink.model.formats import format_of
from hybridlink.model.messages import read_messages
from hybridlink.training.sft.examples import prepare
from rollout.envs.loop import AgentLoop
from tests.support.chat import call
from tests.support.sft import settings
from tests.support.tiny import hybridlink, read_lines, write_rows
from tests.support.vllm import CPU_BUILD, needs_vllm
from tools.settings import ToolSettings

PROBLEMS = [{"question": question, "answer": "3"} for question in ("1 plus 2", "4 plus 4", "3 times 1")]
REPLIES = [
    [
        {"role": "assistant", "content": "Plan: add. Run it.", "tool_calls": [call("a", "python", code="print(1+2)")]},
        {"role": "tool", "tool_call_id": "a", "content": "3"},
        {"role": "assistant", "content": "It is \\boxed{3}"},
    ],
    [{"role": "assistant", "content": "So \\boxed{8}"}],
    [{"role": "assistant", "content": "Now check it again. So \\boxed{3}"}],
]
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


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory, base):
    """It knows those replies by heart."""
    form = format_of(load_model(base).renderer, "chat")
    tools = tool_schemas(build_tools(["python"], ToolSettings(python={"sandbox": "monty"})))
    chats = [
        read_messages([{"role": "user", "content": row["question"]}, *own])
        for row, own in zip(PROBLEMS, REPLIES, strict=True)
    ]
    stock = AutoModelForCausalLM.from_pretrained(base)
    optimizer = torch.optim.AdamW(stock.parameters(), 5e-3)
    examples = [(torch.tensor([form.prompt(one, tools).ids]), len(form.prompt(one[:1], tools).ids)) for one in chats]
    for _ in range(90):
        for ids, start in examples:
            stock(ids, labels=ids.index_fill(1, torch.arange(start), -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    stock.save_pretrained(folder := tmp_path_factory.mktemp("chat"))
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


@pytest.fixture
def command(chat_model, tmp_path):
    problems = write_rows(tmp_path / "problems.jsonl", PROBLEMS)
    return ["data", "distill", problems, "--model", chat_model, *OPTIONS, "--budget=150", "--out", tmp_path / "o.jsonl"]


@pytest.mark.slow
def test_the_right_episodes_become_trajectories_and_a_stopped_job_resumes(
    cli, command, chat_model, tmp_path, monkeypatch
):
    message = cli(*command, "--span.min-steps", 99, ok=False)
    assert "no step became latent" in message and "3 episodes: 2 right, 1 wrong" in message
    journal = tmp_path / ".o.jsonl.journal"
    journal.write_bytes(journal.read_bytes()[:-9])  # killed in the third problem's line
    asked, request = [], Distiller._request
    monkeypatch.setattr(
        Distiller, "_request", lambda self, index, *rest: asked.append(index) or request(self, index, *rest)
    )
    cli(*command)
    rows = read_lines(tmp_path / "o.jsonl")
    assert asked == [2] and [row["rounds"] for row in rows] == EXPECTED and not journal.exists()
    assert [(row["question"], row["span_labels"]["source"]) for row in rows][1] == ("3 times 1", "model-labelled")
    data = prepare(settings(chat_model, tmp_path / "o.jsonl", tmp_path / "run"))
    assert data.agent_config.tools == ("python",) and [*map(bool, data.examples[0].latent_steps)] == [True, True]


@pytest.mark.slow
@needs_vllm
def test_vllm_gives_the_same_trajectories(command, tmp_path):
    hybridlink(*command, "--backend", "vllm", "--max-context", 1024, "--dtype", "float32", env=CPU_BUILD)
    assert [row["rounds"] for row in read_lines(tmp_path / "o.jsonl")] == EXPECTED


def written(model, *pieces, end="eos"):
    """An episode of texts, each with the log-prob of all its tokens."""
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
    found = Distiller(AgentLoop(model), Task("math", "math", [problem]), DistillOptions(keep=2))._choose(
        problem, episodes
    )
    assert found["counts"] == {"right": 4, "wrong": 1, "cut off": 1}
    assert [trace["row"]["rounds"][0]["assistant"].partition("</")[0] for trace in found["traces"]] == [
        "<think>So 3",
        "<think>Then. So 3",
    ]


def test_bad_input_is_refused_and_nothing_is_written(cli, base, tmp_path):
    problems = write_rows(tmp_path / "problems.jsonl", PROBLEMS)
    command = ["data", "distill", problems, "--model", base, "--budget", 2, "--out"]
    assert "12 cut off" in cli(*command, tmp_path / "o.jsonl", ok=False) and not (tmp_path / "o.jsonl").exists()
    assert "would replace the input" in cli(*command, problems, ok=False) and read_lines(problems) == PROBLEMS
    assert "--samples 1" in cli(*command, tmp_path / "o.jsonl", "--temperature", 0, ok=False)
    turns = [{"role": role, "content": "Q"} for role in ("user", "assistant", "user")]
    write_rows(problems, [{"prompt": turns, "answer": "3"}])
    assert "earlier turns" in cli(*command, tmp_path / "o.jsonl", ok=False)
