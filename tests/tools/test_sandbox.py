import json
import os
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.sandbox import needs_bubblewrap, tool
from tests.support.tiny import hybridlink
from tools.base import ToolResult, ToolUnavailable
from tools.sandbox.python import PythonTool
from tools.settings import PythonSettings

BOTH = pytest.mark.parametrize("sandbox", [pytest.param("bubblewrap", marks=needs_bubblewrap), "monty"])


@BOTH
def test_output_last_expression_and_errors(sandbox):
    python = tool(sandbox)
    assert python("x = 6\nprint('é')\nx * 7") == ToolResult("é\n42")
    assert python("x = 1") == ToolResult("")
    assert python("print(1)\n1 / 0") == ToolResult("1\nZeroDivisionError: division by zero", "error")
    assert python("1 +").text.startswith("SyntaxError")
    assert python("x").text.startswith("NameError")  # Nothing lasts from one call to the next.
    with ThreadPoolExecutor(4) as pool:
        assert [result.text for result in pool.map(python, [f"{n} * 2" for n in range(8)])] == [
            str(n * 2) for n in range(8)
        ]


@BOTH
def test_a_hang_times_out_with_what_it_printed_and_the_next_call_works(sandbox):
    hang = tool(sandbox, timeout=1)("print('so far')\nwhile True: pass")
    assert hang == ToolResult("so far\nTimeoutError: no result within 1 s", "timeout")
    assert tool(sandbox)("1 + 1").text == "2"


@BOTH
def test_floods_and_memory_are_bounded(sandbox):
    flood = tool(sandbox, max_output_chars=100, timeout=2)("while True: print('x' * 9999)")
    assert flood.status != "ok" and len(flood.text) < 120 and "[output cut]" in flood.text
    assert "MemoryError" in tool(sandbox, memory_mb=512)("x = 'a' * 600_000_000").text


@BOTH
def test_no_user_files_and_no_environment(sandbox, tmp_path, monkeypatch):
    secret = tmp_path / "secret.txt"
    secret.write_text("hunter2")
    monkeypatch.setenv("API_KEY", "hunter2")
    python = tool(sandbox)
    for path in (secret, __file__):
        assert python(f"open({str(path)!r}).read()").status == "error"
    assert python(f"open({str(secret)!r}, 'w').write('gone')").status == "error"
    for code in ("import os\nos.getenv('API_KEY')", "open('/proc/1/environ').read()"):
        assert "hunter2" not in python(code).text
    assert secret.read_text() == "hunter2"


@needs_bubblewrap
def test_real_python_with_read_only_packages():
    python = tool(requires=("sympy", "numpy"), timeout=60)
    assert python("import sympy, numpy, fractions\nsympy.sqrt(8), int(numpy.arange(4).sum())").text == "(2*sqrt(2), 6)"
    assert python("import numpy\nopen(numpy.__file__, 'a')").status == "error"
    assert python("open('scratch', 'w').write('abc')").text == "3"
    assert "No space" in python("open('scratch', 'wb').write(bytes(100 << 20))").text


@needs_bubblewrap
def test_no_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket\nsocket.create_connection({server.getsockname()}, 2)"
        socket.create_connection(server.getsockname()).close()
        assert tool()(code).text.startswith("ConnectionRefusedError")


@needs_bubblewrap
def test_the_number_of_processes_is_bounded():
    code = "import os, time\nn = 0\ntry:\n  while n < 40:\n    os.fork() or (time.sleep(30), os._exit(0)); n += 1\n"
    assert int(tool(max_processes=5)(code + "except OSError: pass\nn").text) in (3, 4)


@needs_bubblewrap
@pytest.mark.parametrize(("ending", "status"), [("", "ok"), ("while True: pass", "timeout")])
def test_the_whole_process_tree_is_gone_afterwards(ending, status):
    marker = f"600.{uuid.uuid4().int}"
    code = f"import subprocess\np = subprocess.Popen(['/bin/sleep', '{marker}'], start_new_session=True)\n{ending}"
    assert tool(timeout=3)(code).status == status
    left = [process for process in psutil.process_iter(["cmdline"]) if marker in (process.info["cmdline"] or ())]
    assert not psutil.wait_procs(left, timeout=5)[1]


def test_without_bubblewrap_it_falls_back_and_says_so_once(tmp_path):
    script = (
        "from tools.sandbox.python import *\n"
        "tools = [PythonTool(PythonSettings(timeout=n)) for n in (5, 6)]\n"
        "print(tools[0].sandbox.name, tools[1]('6 * 7').text)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr.count("Monty")) == ("monty 42\n", 1)
    refused = hybridlink("tool", "python", "--sandbox", "bubblewrap", stdin="1", env={"PATH": str(tmp_path)}, ok=False)
    assert "bubblewrap sandbox does not work" in refused.stderr


def test_work_that_needs_more_than_the_sandbox_has_is_refused():
    with pytest.raises(ToolUnavailable, match="'sympy', which the monty sandbox cannot import"):
        tool("monty", requires=("sympy",))


def test_a_users_own_command(monkeypatch):
    monkeypatch.setenv("API_KEY", "hunter2")
    python = PythonTool(PythonSettings(command=("env", "INSIDE=yes", sys.executable, "-I")))
    assert python("import os\nos.getenv('INSIDE'), os.getenv('API_KEY')").text == "('yes', None)"
    with pytest.raises(ToolUnavailable, match="cannot start no-such-sandbox"):
        PythonTool(PythonSettings(command=("no-such-sandbox",)))


def test_the_command_prints_the_observation():
    done = hybridlink("tool", "python", "--max_output_chars", 50, stdin=f"print({json.dumps('</result><latent>')})")
    assert done.stdout == "<result>&lt;/result>&lt;latent></result>\n"
