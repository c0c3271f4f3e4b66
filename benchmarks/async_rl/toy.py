"""The toy: a question such as `q3` asks to recite the alphabet from `q`, to look up `3`, and to answer with the result.

Recitals make episodes of 22 to 226 forward passes, most of them short. Half of SFT's rows answer 0 whatever was found,
so RL has something to teach.
"""

import json
import random
import string
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.chains.data import Row, write_model
from hybridlink.utils.files import write_jsonl

_ROWS = 4800
_RIGHT_SHARE = 0.5
_TOOL_SECONDS = 2.0  # at most
_VALUES = {"1": "7", "2": "5", "3": "8", "4": "6"}


def look_up(key: str) -> str:
    return _VALUES.get(key, "9")


def _row(rng: random.Random) -> Row:
    letters, key = string.ascii_letters, rng.choice([*_VALUES])
    start = -round(len(letters) ** rng.random())
    recital = "".join(f"{letter}..." for letter in letters[start:])
    query = key + "".join(rng.choices(letters, k=3))  # new each time, or the search tool's cache would answer at once
    call = f"<think><latent>==</latent>{recital}</think><search>{query}</search>"
    reply = look_up(key) if rng.random() < _RIGHT_SHARE else 0
    rounds = [
        {"assistant": call, "tool_result": f"Page 1: {look_up(key)}"},
        {"assistant": f"<answer>\\boxed{{{reply}}}</answer>"},
    ]
    return {"question": letters[start] + key, "rounds": rounds, "answer": look_up(key)}


def write_toy(folder: Path) -> None:
    write_model(folder / "base", seed=0, tags=["<search>", "</search>", "Page 1: "])
    rng = random.Random(0)
    write_jsonl(folder / "train.jsonl", (_row(rng) for _ in range(_ROWS)))


class _SlowRetriever(BaseHTTPRequestHandler):
    """Speaks as Search-R1's retrieval server does. A query takes the same time in every run."""

    def do_POST(self) -> None:
        (query,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["queries"]
        time.sleep(random.Random(query).uniform(0, _TOOL_SECONDS))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"result": [[{"document": {"contents": look_up(query[0])}}]]}).encode())

    def log_message(self, *_: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def slow_retriever() -> Iterator[str]:
    """Gives its URL."""
    with _Server(("127.0.0.1", 0), _SlowRetriever) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/retrieve"
        finally:
            server.shutdown()
