"""`openenv_server.py` gets a process of its own, since importing OpenEnv installs an import hook."""

import importlib.util
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

_QUIET = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}


@contextmanager
def serve(name, sessions):
    if not importlib.util.find_spec("openenv"):
        pytest.skip("no OpenEnv")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script, descriptor = Path(__file__).with_name("openenv_server.py"), listener.fileno()
        command = [sys.executable, "-P", script, name, str(sessions), str(descriptor)]
        server = subprocess.Popen(command, pass_fds=[descriptor], env=os.environ | _QUIET)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with server:
        try:
            yield url
        finally:
            server.kill()
