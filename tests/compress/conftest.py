import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hybridlink.data.toolbox import build_tools
from hybridlink.model.checkpoint import load_model
from hybridlink.model.formats import format_of
from hybridlink.model.messages import read_messages
from hybridlink.model.schemas import tool_schemas
from tests.support.chat import call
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
NUMBERS = [{"question": f"What is {letter} {digit}?", "answer": str(digit)} for letter in "abcd" for digit in range(5)]
REASONING = "Plan: add then check it again then done."


def tokenised(base, chats, tools):
    """Return the ids of each chat's first prompt, and those of the whole chat."""
    form = format_of(load_model(base).renderer, "chat")
    return [[form.prompt(read_messages(part), tools).ids for part in (chat[:1], chat)] for chat in chats]


def taught(base, folder, examples, steps):
    """Teach a plain transformers model by heart how each prompt goes on."""
    stock = AutoModelForCausalLM.from_pretrained(base)
    optimizer = torch.optim.AdamW(stock.parameters(), 5e-3)
    rows, starts = [torch.tensor(whole) for _, whole in examples], [len(prompt) for prompt, _ in examples]
    labels = [row.index_fill(0, torch.arange(start), -100) for row, start in zip(rows, starts, strict=True)]
    pad = torch.nn.utils.rnn.pad_sequence
    for _ in range(steps):
        stock(pad(rows, True), labels=pad(labels, True, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    stock.save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory, base):
    """This model gives REPLIES to PROBLEMS when it is offered the Python tool."""
    tools = tool_schemas(build_tools(["python"], ToolSettings(python={"sandbox": "monty"})))
    chats = [[{"role": "user", "content": row["question"]}, *own] for row, own in zip(PROBLEMS, REPLIES, strict=True)]
    return taught(base, tmp_path_factory.mktemp("chat"), tokenised(base, chats, tools), 90)


@pytest.fixture(scope="session")
def reasoner(tmp_path_factory, base):
    """This model answers each of NUMBERS with REASONING and then its digit."""
    chats = [
        [
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": f"{REASONING} So {row['answer']}"},
        ]
        for row in NUMBERS
    ]
    return taught(base, tmp_path_factory.mktemp("reasoner"), tokenised(base, chats, []), 120)
