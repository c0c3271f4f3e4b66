"""These context managers serve a plain export on the CPU in fp32, from vLLM's own server or from llama.cpp's."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import torch
from openai import APIError, OpenAI

from benchmarks.vllm_cpu import ENVIRONMENT

CONVERTER = shutil.which("convert_hf_to_gguf.py")
HAS_LLAMA_CPP = bool(CONVERTER and shutil.which("llama-server"))
_CONTEXT = "512"
_PATIENCE = 600  # A server has this many seconds to start.


def vllm_server(export: Path, *options: str) -> AbstractContextManager[OpenAI]:
    """This is the server of `vllm serve`, a command that itself does not start on the CPU build."""
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", str(export), *options]
    command += ["--served-model-name=agent", "--dtype=float32", "--enforce-eager", "--max-model-len", _CONTEXT]
    # Stock vLLM needs neither Triton's interpreter nor the plug-ins with which our back ends run on a CPU.
    stock = {name: value for name, value in ENVIRONMENT.items() if name not in ("TRITON_INTERPRET", "PYTHONPATH")}
    return _serving([*command, "--distributed-executor-backend=uni"], stock | {"VLLM_NO_USAGE_STATS": "1"})


def llama_server(gguf: Path) -> AbstractContextManager[OpenAI]:
    command = ["llama-server", "--model", str(gguf), "--ctx-size", _CONTEXT, "--threads", str(torch.get_num_threads())]
    return _serving([*command, "--parallel", "1", "--cache-type-k", "f32", "--cache-type-v", "f32"], {})


@contextmanager
def _serving(command: list[str], environment: dict[str, str]) -> Iterator[OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment) as server,
    ):
        try:
            deadline = time.monotonic() + _PATIENCE
            while not _is_up(client):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"the server did not start:\n{log.read()[-6000:]}")
                time.sleep(0.5)
            yield client
        finally:
            server.terminate()


def _is_up(client: OpenAI) -> bool:
    with suppress(APIError):
        client.get(str(client.base_url.join("/health")), cast_to=object)
        return True
    return False
