"""Many sandbox calls queue by core, start warm, and see nothing of each other."""

import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.sandbox import needs_bubblewrap, tool
from tools.base import ToolResult, ToolUnavailable
from tools.sandbox import cores, process
from tools.sandbox.cores import free_core, usable_cores

pytestmark = needs_bubblewrap
LEAVE_TRACES = """
import builtins, ctypes, os, socket, sympy
builtins.trace = sympy.trace_of_a_call = os.environ["TRACE"] = "1"
for folder in ("/tmp", "/dev/shm"):
    open(f"{folder}/trace", "w").close()
assert ctypes.CDLL(None).shmget(7, 64, 0o1666) >= 0
server = socket.create_server(("127.0.0.1", 7007))
"""
LOOK_FOR_TRACES = """
import builtins, ctypes, os, socket, sympy
status = dict(line.split(":\\t") for line in open("/proc/self/status").read().splitlines() if ":\\t" in line)
found = {
    "memory": hasattr(builtins, "trace") or hasattr(sympy, "trace_of_a_call") or "TRACE" in os.environ,
    "files": any(os.path.exists(f"{folder}/trace") for folder in ("/tmp", "/dev/shm")),
    "ipc": ctypes.CDLL(None).shmget(7, 64, 0) >= 0,
    "port": socket.socket().connect_ex(("127.0.0.1", 7007)) == 0,
    "processes": {name for name in os.listdir("/proc") if name.isdigit()} - {"1", str(os.getpid())},
    "descriptors": len(os.listdir("/proc/self/fd")) > 5,  # Three streams, the error report and this list are open.
    "capabilities": any(int(status[name], 16) for name in ("CapEff", "CapPrm", "CapAmb")),
    "privileges": os.getuid() == 0 or status["NoNewPrivs"] != "1",
}
[name for name, seen in found.items() if seen]
"""


@pytest.fixture
def own_queue(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "lock_folder", lambda: tmp_path)


@pytest.fixture
def warm():
    if not process._can_fork(shutil.which("bwrap")):
        pytest.skip("no namespaces inside bubblewrap")


def children_named(name):
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] * (child.name() == name)
    return found


def test_64_calls_at_once_that_import_sympy_all_succeed(own_queue, warm):
    python = tool()
    programs = [f"import sys\nwarm = 'sympy' in sys.modules\nimport sympy\nwarm, sympy.S({n})" for n in range(64)]
    with ThreadPoolExecutor(64) as threads:
        assert list(threads.map(python, programs)) == [ToolResult(f"(True, {n})") for n in range(64)]


def test_a_call_waits_for_a_core_and_that_does_not_count_against_it(own_queue):
    python = tool(timeout=2)
    with ThreadPoolExecutor(1) as threads:
        with ExitStack() as busy:
            for _ in usable_cores():
                busy.enter_context(free_core())
            call = threads.submit(python, "6 * 7")
            with pytest.raises(TimeoutError):
                call.result(timeout=2.5)
        assert call.result() == ToolResult("42")


def test_processes_share_the_cores_and_a_killed_one_frees_its_own(tmp_path, monkeypatch):
    script = (
        "from tools.sandbox.cores import *\n"
        "with ExitStack() as busy:\n"
        "    [busy.enter_context(free_core()) for _ in usable_cores()]\n"
        "    input('busy\\n')"
    )
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"busy\n"
        thread = threading.Thread(target=tool(), args=["1"])
        thread.start()
        thread.join(0.5)
        waited = thread.is_alive()
        other.kill()
    thread.join()
    assert waited


@pytest.mark.parametrize("memory_mb", [2048, 500], ids=["warm", "cold"])
def test_calls_see_nothing_of_each_other(memory_mb):
    sandbox = tool(memory_mb=memory_mb, timeout=120).sandbox  # This skips the queue, as both must run at once.
    assert sandbox.run(LEAVE_TRACES + LOOK_FOR_TRACES).text == "['memory', 'files', 'ipc', 'port', 'descriptors']"
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(sandbox.run, LEAVE_TRACES + "import subprocess\nsubprocess.call(['/bin/sleep', '99'])")
        while not (sleepers := children_named("sleep")):
            assert not first.done(), first.result()
            time.sleep(0.05)
        meanwhile = sandbox.run(LOOK_FOR_TRACES)
        sleepers[0].kill()
    assert meanwhile == sandbox.run(LOOK_FOR_TRACES) == ToolResult("[]")


def test_a_call_inherits_neither_imports_nor_random_numbers():
    python = tool(timeout=60)
    draw = "import random, numpy, sympy\nprint(random.random(), numpy.random.rand(), sympy.randprime(2, 10**15))"
    first, second = (python(draw).text.split() for _ in range(2))
    assert len({*first, *second}) == 6
    assert python("import sys\n[name for name in sys.modules if name.endswith(('mpy', 'mpmath'))]").text == "[]"


def test_a_killed_fork_server_is_replaced(warm):
    python = tool()
    assert python("1").status == "ok"
    server = psutil.Process(process._fork_server(shutil.which("bwrap"), ())._process.pid)
    for child in (processes := [*server.children(recursive=True), server]):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(processes, timeout=1)
    assert python("6 * 7") == ToolResult("42")


def test_a_lock_folder_of_another_user_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("os.geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(ToolUnavailable, match="belongs to another user; remove it, or set TMPDIR"):
        tool()
