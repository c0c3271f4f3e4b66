"""Time the demo's agent on each stack in turn, greedy and in fp32, with one sequence at a time.

Each stack writes the same problems' replies up to the first tool call. The times include the prompt and, for a server,
the HTTP request. Loading and one problem to warm up are left out. vLLM runs eagerly, and every KV cache is in fp32.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from openai import OpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import vllm_cpu
from benchmarks.stacks.servers import CONVERTER, HAS_LLAMA_CPP, llama_server, vllm_server
from hybridlink.data.sources import Source
from hybridlink.model.export import export_model
from hybridlink.utils.results import markdown_table
from rollout import Agent, Rules

BUDGET, END_OF_CALL = 100, "</python>"
Ask = Callable[[str], str]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the demo's checkpoint")
    parser.add_argument("--problems", type=int, default=10)
    args = parser.parse_args()
    problems = Source.model_validate({"path": "generated", "limit": args.problems + 1, "seed": 7}).problems()
    warm_up, *questions = (problem.question for problem in problems)
    seconds, replies = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        export_model(args.model, export := Path(folder, "agent"))
        for name, ask in _stacks(export):
            ask(warm_up)
            start = time.perf_counter()
            replies[name] = [ask(question).removesuffix(END_OF_CALL).strip() for question in questions]
            seconds[name] = time.perf_counter() - start
    table = [["stack", "seconds", "speed over hf in text", "replies equal to hf's in text"]]
    for name, taken in seconds.items():
        equal = sum(map(str.__eq__, replies[name], replies["hf, text"]))
        table.append([name, f"{taken:.1f}", f"{seconds['hf, text'] / taken:.2f}", f"{equal} of {len(questions)}"])
    print(markdown_table(table))


def _stacks(export: Path) -> Iterator[tuple[str, Ask]]:
    """Yield each stack's name and a function that asks it. A server runs only during its own turn."""
    agent, tokenizer = Agent.from_pretrained(export, device="cpu"), AutoTokenizer.from_pretrained(export)
    modes: dict[str, dict[str, Any]] = {
        "text": {"text_only": True, "draft": "none"},
        "drafts": {"text_only": True},
        "merged thoughts": {"draft": "none"},
    }
    for mode, changes in modes.items():
        rules = Rules(budget=BUDGET, max_tool_calls=0, **changes)
        yield f"hf, {mode}", functools.partial(_ask_agent, agent, tokenizer, rules)
    for name, custom in (("the export's generate, merged thoughts", True), ("plain transformers", False)):
        model = AutoModelForCausalLM.from_pretrained(export, dtype="float32", trust_remote_code=custom)
        options = {} if custom else {"stop_strings": END_OF_CALL, "tokenizer": tokenizer}
        yield name, functools.partial(_ask_transformers, model, tokenizer, options)
    if vllm_cpu.INSTALLED:
        with vllm_server(export) as client:
            yield "vLLM's server", functools.partial(_ask_server, client)
    if HAS_LLAMA_CPP:
        gguf = export.with_suffix(".gguf")
        command = [sys.executable, str(CONVERTER), str(export), "--outtype", "f32", "--outfile", str(gguf)]
        subprocess.run(command, check=True, capture_output=True)
        with llama_server(gguf) as client:
            yield "llama.cpp", functools.partial(_ask_server, client)


def _ask_agent(agent: Agent, tokenizer: Any, rules: Rules, question: str) -> str:
    """The reply includes the tokens of merged thoughts, as that of the export's `generate` does."""
    _, *reply = agent.run(question, rules=rules).segments
    return tokenizer.decode([token for segment in reply for token in segment.ids], skip_special_tokens=True)


def _ask_transformers(model: Any, tokenizer: Any, options: dict[str, Any], question: str) -> str:
    messages = [{"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    reply = model.generate(ids, do_sample=False, max_new_tokens=BUDGET, **options)[0, ids.size(1) :]
    return tokenizer.decode(reply, skip_special_tokens=True)


def _ask_server(client: OpenAI, question: str) -> str:
    messages: Any = [{"role": "user", "content": question}]
    options: dict[str, Any] = {"temperature": 0, "max_tokens": BUDGET, "stop": END_OF_CALL}
    return client.chat.completions.create(model="agent", messages=messages, **options).choices[0].message.content or ""


if __name__ == "__main__":
    main()
