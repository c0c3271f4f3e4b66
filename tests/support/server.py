"""Tests use real servers on loopback: `hybridlink serve` as a process, or its app in a thread."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from dataclasses import replace

import openai
import torch
import uvicorn

from rollout.engine.async_engine import AsyncEngine
from rollout.envs.base import ToolEnvironment
from rollout.loading import make_engine
from rollout.server.app import Server
from rollout.server.options import ServeOptions
from tools.environments.environments import open_environments


class Running:
    def __init__(self, process, url, key):
        self.process, self.url, self.port = process, url, int(url.rpartition(":")[2])
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=300)

    def chat(self, *turns, **options):
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def post(self, body):
        """Send a chat that the official client cannot encode."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.client.api_key}"}
        request = urllib.request.Request(f"{self.url}/v1/chat/completions", json.dumps(body).encode(), headers)
        return json.load(urllib.request.urlopen(request))

    def load(self):
        return json.load(urllib.request.urlopen(f"{self.url}/health"))

    def wait_for(self, **load):
        deadline = time.monotonic() + 120
        while not load.items() <= self.load().items():
            assert time.monotonic() < deadline, self.load()
            time.sleep(0.02)

    def send(self, body):
        """Send a request whose reply nobody reads."""
        connection = socket.create_connection(("127.0.0.1", self.port))
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(body := json.dumps(body))}\r\n\r\n{body}".encode())
        return connection


@contextlib.contextmanager
def serving(model, folder, *options, key="", env=()):
    command = [sys.executable, "-m", "hybridlink", "serve", "--model", model, "--port", 0, *options]
    log, environment = folder / "server.log", os.environ | dict(env) | {"HYBRIDLINK_API_KEY": key}
    with log.open("w") as file, subprocess.Popen([*map(str, command)], stderr=file, env=environment) as process:
        try:
            while not (url := re.search(r"(http://\S+)/v1", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield Running(process, url[1], key)
            assert process.poll() is None
        finally:
            process.terminate()
    assert "Traceback" not in log.read_text()


class ScriptedEngine(AsyncEngine):
    """The next requests each write one of `replies`: ids, or a text in which `$` is the end token.

    Latent steps are the model's own. A grammar takes over where a reply ends.
    """

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.replies, self.sequences = [], []

    def add(self, request, *tools, **options):
        if self.replies:
            request = replace(request, allowed_tokens=self._dictate(self.replies.pop(0), request.allowed_tokens))
        self.sequences.append(super().add(request, *tools, **options))
        return self.sequences[-1]

    def _dictate(self, reply, grammar):
        renderer = self.model.renderer
        ids = reply
        if isinstance(reply, str):
            pieces = re.split(r"(\$)|(?<=</python>)|(?<=</tool>)", reply)
            encoded = ([renderer.end_of_turn] if piece == "$" else renderer.encode(piece or "") for piece in pieces)
            ids = [token for piece in encoded for token in piece]

        def allowed(sequence):
            mask, index = grammar(sequence) if grammar else None, sequence.token_counts().total()
            if index >= len(ids):
                return mask
            return (torch.arange(renderer.size) == ids[index]) & (True if mask is None else mask)

        return allowed


@contextlib.contextmanager
def scripted(model, tools=(), **options):
    """Serve the model in a thread. The result has its `engine`, and `say` to set its next replies."""
    limits = {"budget": 300, "max_requests": 8, "conversations": 8, "stored_responses": 4}
    options = ServeOptions(**limits | {"span": {"min_steps": 3, "max_steps": 3}} | options)
    engine = ScriptedEngine(make_engine(model, options.engine).core)
    app = Server(engine, ToolEnvironment(tools), options, "tiny", None, open_environments(options)).app()
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        running = Running(None, f"http://127.0.0.1:{listener.getsockname()[1]}", "")
        running.engine, running.say = engine, lambda *replies: engine.replies.__setitem__(slice(None), replies)
        try:
            yield running
        finally:
            server.should_exit = True
            thread.join()


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def streamed(chunks):
    deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
    return ["".join(getattr(delta, key, None) or "" for delta in deltas) for key in ("content", "reasoning_content")]
