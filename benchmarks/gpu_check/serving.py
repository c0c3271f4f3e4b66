"""The parts `serve` and `vllm_serve` put our server and vLLM's under streaming clients, on the cycle model's text."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import time
from statistics import median

import aiohttp

from benchmarks.gpu_check.generation import VLLM_SHARE
from benchmarks.gpu_check.lookahead import prompts
from benchmarks.gpu_check.part import Part
from benchmarks.gpu_check.scale import word

_WORDS = re.compile(rb'"(content|reasoning|reasoning_content)": ?"[^"]*[a-z]{4}')  # An event has a generated word.


def serve(part: Part) -> None:
    options = {"backend": "vllm_native", "max-context": part.scale.context, "loop-window": 0}
    options |= {"engine.max-batch": part.scale.largest_batch, "vllm.gpu-memory-utilization": VLLM_SHARE}
    _measure(part, ["hybridlink", "serve", "--text-only"], options)


def vllm_serve(part: Part) -> None:
    """This is the server of `vllm serve`. That command itself does not start on the CPU build."""
    options: dict[str, object] = {"max-model-len": part.scale.context, "max-num-seqs": part.scale.largest_batch}
    options |= {"dtype": "float32"} if part.small else {"gpu-memory-utilization": VLLM_SHARE}
    _measure(part, ["vllm.entrypoints.openai.api_server", *["--enforce-eager"] * part.small], options)


def _measure(part: Part, command: list[str], options: dict[str, object]) -> None:
    """`command` is a module and its first arguments."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = options | {"model": part.model("cycle"), "host": "127.0.0.1", "port": port}
    arguments = [*command, *(f"--{key}={value}" for key, value in options.items())]
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", *arguments]) as server:
        try:
            asyncio.run(_clients(part, f"http://127.0.0.1:{port}", server, started))
        finally:
            server.terminate()


async def _clients(part: Part, url: str, server: subprocess.Popen, started: float) -> None:
    shape, workload = part.scale.training, part.scale.workloads["64"]

    async def ask(ids: list[int], tokens: int) -> tuple[float, int]:
        """Return the seconds to the first word, and the reply's tokens. Nothing is parsed while the reply streams."""
        question = "?" + "".join(word(token - shape.word_ids.start) for token in ids)
        body = {"model": str(part.model("cycle")), "messages": [{"role": "user", "content": question}]}
        options = {"max_tokens": tokens, "temperature": 1, "stream": True, "stream_options": {"include_usage": True}}
        start, first, events = time.perf_counter(), 0.0, bytearray()
        async with session.post("/v1/chat/completions", json=body | options) as response:
            async for data in response.content.iter_any():
                events += data
                first = first or (time.perf_counter() - start) * bool(_WORDS.search(events))
        last = json.loads(events.split(b"data: ")[-2])  # Only `[DONE]` follows it.
        return first, last["usage"]["completion_tokens"]

    async def is_up() -> bool:
        if server.poll() is not None:
            sys.exit(server.returncode)  # The server's error stays the log's last line.
        try:
            async with session.get("/v1/models"):
                return True
        except aiohttp.ClientError:
            return False

    async with aiohttp.ClientSession(url, raise_for_status=True, timeout=aiohttp.ClientTimeout()) as session:
        while not await is_up():
            await asyncio.sleep(0.2)
        ready = time.perf_counter() - started
        await ask(prompts(workload, shape, 0)[0], 2)
        part.record(start_seconds=ready, first_token_seconds=time.perf_counter() - started)
        runs = []
        for seed in range(1, 1 + part.scale.runs):
            batch, start = prompts(workload, shape, seed), time.perf_counter()
            waits, tokens = zip(*await asyncio.gather(*(ask(ids, workload.passes) for ids in batch)), strict=True)
            runs.append((sum(tokens) / (time.perf_counter() - start), 1000 * median(waits)))
    part.record(clients=len(batch), streamed_per_second=max(runs)[0], first_token_ms=max(runs)[1])
    part.check("replies_are_whole", all(waits) and {*tokens} == {workload.passes})
