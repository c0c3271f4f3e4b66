"""The program that runs inside a sandbox: it lowers its limits, then executes the code on stdin.

Its source is passed to `python -c`, so it may use the standard library only.
"""

import ast
import json
import os
import resource
import signal
import sys


def confine(limits: dict) -> None:
    if limits["uid"]:
        os.setgroups([])
        os.setgid(limits["uid"])
        os.setuid(limits["uid"])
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
    signal.alarm(limits["seconds"])  # a container can outlive the client that the caller kills
    sys.path.extend(limits["path"])
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"  # threads count as processes


def execute(code: str) -> None:
    """Run `code`, printing the value of a last bare expression as a notebook would."""
    tree = ast.parse(code, "<python>")
    scope = {"__name__": "__main__", "exit": sys.exit, "quit": sys.exit}
    last = tree.body[-1] if tree.body else None
    if isinstance(last, ast.Expr):
        tree.body.pop()
    exec(compile(tree, "<python>", "exec"), scope)
    if isinstance(last, ast.Expr):
        value = eval(compile(ast.Expression(last.value), "<python>", "eval"), scope)
        if value is not None:
            print(value)


def main() -> None:
    confine(json.loads(sys.argv[1]))
    os.write(1, b"\x02")  # tells the caller that the sandbox started, so any failure from here on is the code's
    try:
        execute(sys.stdin.buffer.read().decode(errors="replace"))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}".rstrip(": "))


if __name__ == "__main__":
    main()
