"""A model's program runs against a problem's tests in the sandbox."""

import math
import secrets
from dataclasses import dataclass

from tools.base import ToolUnavailable
from tools.sandbox.python import PythonTool
from tools.settings import PythonSettings

_MEMORY_MB = 4096  # A reference solution of MBPP+ takes more than the tool's default.
_WALL_FACTOR = 5  # The limit is on processor time, so that a busy machine does not fail a right program.
# The program has a module of its own, so its `__main__` block does not run. What it prints is dropped.
_HARNESS = """
import os, resource, sys, types
def run():
    resource.setrlimit(resource.RLIMIT_CPU, ({seconds}, {seconds}))
    verdict = os.dup(1)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    module = sys.modules["solution"] = types.ModuleType("solution")
    for source in {sources!r}:
        exec(source, vars(module))
    os.write(verdict, {token!r}.encode())
    os._exit(0)
run()
"""


@dataclass(frozen=True)
class Tests:
    __test__ = False  # pytest would otherwise collect this class by its name.

    start: str  # The problem gives this code: imports, helpers and the function's signature.
    checks: str  # This code raises if the program is wrong.


class ProgramRunner:
    def __init__(self, settings: PythonSettings, requires: tuple[str, ...], seconds: float) -> None:
        """Start the sandbox, and raise `ToolUnavailable` if a right program could not pass in it."""
        if "memory_mb" not in settings.model_fields_set:
            settings = settings.model_copy(update={"memory_mb": _MEMORY_MB})
        self._seconds = math.ceil(seconds)
        limits = {"timeout": _WALL_FACTOR * self._seconds, "max_output_chars": 2000}
        self._python = PythonTool(settings.model_copy(update=limits))
        self.sandbox = self._python.sandbox.name
        if self.sandbox == "monty":
            raise ToolUnavailable("its tests need CPython; install bubblewrap, or name a sandbox in --python.command")
        patient = PythonTool(settings.model_copy(update={"timeout": max(seconds, 60)}))
        for module in requires:
            if patient(f"import {module}").status != "ok":
                raise ToolUnavailable(f"its tests import {module}, which the {self.sandbox} sandbox cannot")

    def passes(self, program: str, tests: Tests) -> bool | None:
        """Run the tests, or return None if the sandbox broke. A pass prints a random word after the last check."""
        is_body = program.lstrip("\n")[:1].isspace()
        sources = [f"{tests.start}\n{program}"] if is_body else [tests.start, program]
        token = secrets.token_hex(16)
        result = self._python(_HARNESS.format(sources=[*sources, tests.checks], token=token, seconds=self._seconds))
        return None if result.status == "failed" else result.text == token
