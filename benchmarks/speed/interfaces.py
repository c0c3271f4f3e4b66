"""The workload `interfaces` times `ask`, `eval`, `serve` and `Agent` beside plain transformers, all greedy.

Each has a small and a large input. A command is timed from its launch to its end, except that the large `serve` times
only its clients. `Agent` is timed once it is loaded. The long texts are Python's own help topics.
"""

import functools
import json
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

from benchmarks.speed import plain
from benchmarks.speed.measuring import Work, now
from hybridlink.errors import RunStopped
from hybridlink.utils.files import write_jsonl
from rollout import Agent, Rules

Replies = tuple[list[str], float | None]  # The seconds are None where the whole call counts.

_OURS, _PLAIN = [sys.executable, "-m", "hybridlink"], [sys.executable, "-P", plain.__file__]
_SHORT = "Why do leaves change their colour in autumn?"
_FOLLOW_UPS = ["Give an example.", "What is a common mistake?", "Explain that to a child.", "Sum it up."]


def comparisons(folder: Path, tokens: int) -> Iterator[dict[str, Callable[[], Work]]]:
    """Yield the two sides of each job, ours first. A reply has at most `tokens` tokens."""
    model, tokenizer = str(folder), AutoTokenizer.from_pretrained(folder)
    flags = ["--model", model, "--budget", str(tokens), "--loop-window", "0"]

    def work(run: Callable[[], Replies]) -> Work:
        replies, seconds = run()
        ids = [tokenizer.encode(reply.replace(tokenizer.eos_token, "").strip()) for reply in replies]
        return Work(sum(map(len, ids)), seconds=seconds, tokens=ids)

    def sides(name: str, ours: Callable[[], Replies], theirs: Callable[[], Replies]) -> dict[str, Callable[[], Work]]:
        return {name: functools.partial(work, ours), f"{name}_transformers": functools.partial(work, theirs)}

    for name, question in {"ask_small": _SHORT, "ask_large": _summary_request("specialnames", 7000)}.items():
        commands = [*_OURS, "ask", question, *flags], [*_PLAIN, "ask", model, question, str(tokens)]
        yield sides(name, *(functools.partial(_ask, command) for command in commands))
    for name, count in {"eval_small": 4, "eval_large": 64}.items():
        with TemporaryDirectory() as scratch:
            write_jsonl(data := Path(scratch, "problems.jsonl"), _problems(count))
            theirs = functools.partial(_plain_eval, [*_PLAIN, "evaluate", model, str(data), str(tokens)])
            yield sides(name, functools.partial(_eval, data, flags), theirs)
    crowd = [_summary_request(topic, 100 + 40 * index) for index, topic in enumerate(sorted(topics)[:16])]
    for name, questions in {"serve_small": [_SHORT], "serve_large": crowd}.items():
        commands = [*_OURS, "serve", *flags, "--port"], [*_PLAIN, "serve", model, str(len(questions))]
        yield sides(name, *(functools.partial(_serve, command, model, questions, tokens) for command in commands))
    long_chat = [_summary_request("exceptions", 2500), *_FOLLOW_UPS]
    for name, messages in {"agent_small": [_SHORT], "agent_large": long_chat}.items():
        yield sides(name, *(functools.partial(talk, model, messages, tokens) for talk in (_agent, _plain_chat)))


def _summary_request(topic: str, characters: int) -> str:
    return f"Summarise this text.\n\n{' '.join(topics[topic].split())[:characters]}"


def _problems(count: int) -> list[dict[str, str]]:
    rng, rows = random.Random(0), []
    for _ in range(count):
        loads = [rng.randint(2, 90) for _ in range(rng.randint(2, 7))]
        trips = " ".join(f"On trip {trip} it carries {load} crates." for trip, load in enumerate(loads, 1))
        rows.append(
            {"question": f"A ferry crosses a lake. {trips} How many crates is that?", "answer": f"{sum(loads)}"}
        )
    return rows


def _output(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RunStopped(f"a timed command failed: {done.stderr[-2000:]}")
    return done.stdout


def _ask(command: list[str]) -> Replies:
    return [_output(command)], None


def _eval(data: Path, flags: list[str]) -> Replies:
    with TemporaryDirectory() as out:
        _output([*_OURS, "eval", *flags, "--task", "math", "--data", str(data), "--instruction", "", "--out", out])
        rows = [json.loads(line) for line in Path(out, "episodes.jsonl").read_text().splitlines()]
    return [row["output"] for row in sorted(rows, key=lambda row: row["index"])], None


def _plain_eval(command: list[str]) -> Replies:
    return [json.loads(line)["output"] for line in _output(command).splitlines()], None


def _serve(command: list[str], model: str, questions: list[str], tokens: int) -> Replies:
    """Start a server, whose `command` lacks only the port, and give each question a streaming client."""
    import openai

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def ask(question: str, limit: int = tokens) -> str:
        chunks = client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": question}], max_tokens=limit, temperature=0, stream=True
        )
        return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)

    launched = now()
    with subprocess.Popen([*command, str(port)], stdout=subprocess.DEVNULL) as server, client:
        try:
            while not _listens(port):
                if server.poll() is not None:
                    raise RunStopped("a timed server ended before it listened")
                time.sleep(0.05)
            if len(questions) == 1:
                return [ask(questions[0])], now() - launched
            ask(_SHORT, 1)
            started = now()
            with ThreadPoolExecutor(len(questions)) as clients:
                return [*clients.map(ask, questions)], now() - started
        finally:
            server.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def _agent(model: str, messages: list[str], tokens: int) -> Replies:
    conversation, started = Agent.from_pretrained(model).chat(rules=Rules(budget=tokens, loop_window=0)), now()
    return [conversation.send(message).output for message in messages], now() - started


def _plain_chat(model: str, messages: list[str], tokens: int) -> Replies:
    chat, history, started = plain.Chat(model), list[dict[str, str]](), now()
    for message in messages:
        history.append({"role": "user", "content": message})
        history.append({"role": "assistant", "content": chat.replies([history], tokens)[0]})
    return [turn["content"] for turn in history[1::2]], now() - started
