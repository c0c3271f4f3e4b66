"""This program runs inside a sandbox. It lowers its limits, and then executes the code on stdin as `__main__`.

Its source is passed to `python -c`, so it may use the standard library only.
"""

import ast
import atexit
import json
import linecache
import os
import resource
import signal
import sys
import types
import warnings
from contextlib import suppress
from typing import NoReturn

_FILE_NAME = "<python>"
_VISIBLE_CORES = 2


def change_user(uid: int) -> None:
    if uid and uid != os.getuid():
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)


def set_up(path: list[str]) -> None:
    """Set the path and the thread counts, which must happen before the first import of a package."""
    sys.path.extend(folder for folder in path if folder not in sys.path)
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"  # Threads count as processes.
    # A pool starts a process for each core of the machine, which the process limit would refuse.
    vars(os).update(dict.fromkeys(vars(os).keys() & {"cpu_count", "process_cpu_count"}, lambda: _VISIBLE_CORES))


def confine(limits: dict) -> None:
    change_user(limits["uid"])
    bounds = {
        resource.RLIMIT_AS: limits["memory"],
        resource.RLIMIT_FSIZE: limits["memory"],
        resource.RLIMIT_CPU: limits["seconds"],
        resource.RLIMIT_CORE: 0,
    }
    if limits["processes"]:
        bounds[resource.RLIMIT_NPROC] = limits["processes"]
    for kind, bound in bounds.items():
        ceiling = resource.getrlimit(kind)[1]
        if ceiling == resource.RLIM_INFINITY or bound < ceiling:
            resource.setrlimit(kind, (bound, bound))
    signal.alarm(limits["seconds"])  # A container can outlive the client that the caller kills.


def execute(code: str, script: str | None) -> None:
    """Run `code` as a script would be run, but print the value of a last bare expression, as a notebook would."""
    tree = ast.parse(code, _FILE_NAME)
    # doctest, unittest and pickle look the program up in sys.modules, and inspect looks for its source in linecache.
    scope = vars(main := types.ModuleType("__main__"))
    scope.update(exit=sys.exit, quit=sys.exit, __file__=script or _FILE_NAME)
    sys.modules["__main__"], sys.argv = main, ["main.py"]
    linecache.cache[_FILE_NAME] = (len(code), None, code.splitlines(keepends=True), _FILE_NAME)
    if script:  # multiprocessing's spawn and forkserver methods import the script again.
        with open(script, "w", encoding="utf-8") as file:
            file.write(code)
    last = tree.body[-1] if tree.body else None
    if isinstance(last, ast.Expr):
        tree.body.pop()
    exec(compile(tree, _FILE_NAME, "exec"), scope)
    if isinstance(last, ast.Expr):
        value = eval(compile(ast.Expression(last.value), _FILE_NAME, "eval"), scope)
        if value is not None:
            print(value)


def run(limits: dict) -> NoReturn:
    set_up(limits["path"])
    confine(limits)
    with open(0, closefd=False) as source:
        code = json.load(source)
    # The program's stderr, where unittest reports, joins its output. The real one is left for why the program failed.
    report = os.dup(2)
    os.dup2(1, 2)
    warnings.showwarning = lambda *args, **kwargs: None
    os.write(1, b"\x02")  # The sandbox has started. The time limit runs, and any later failure is the code's.
    outcome: object = None
    try:
        execute(code, limits["script"])
    except SystemExit as stop:
        outcome = stop.code
    except BaseException as error:
        outcome = f"{type(error).__name__}: {error}".rstrip(": ")
    _exit(outcome, report)


def _exit(outcome: object, report: int) -> NoReturn:
    """Exit as `sys.exit` does, but without tearing down the modules, which takes longer than most calls."""
    status = (outcome or 0) if isinstance(outcome, int | None) else 1
    if not isinstance(outcome, int | None):
        with suppress(OSError), open(report, "w", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(str(outcome))
    with suppress(Exception):
        if threading := sys.modules.get("threading"):
            threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    os._exit(status & 255)


if __name__ == "__main__":
    run(json.loads(sys.argv[1]))
