"""The `python` tool picks a sandbox, proves that it works, and runs the model's code in it."""

import functools
import logging

from tools.base import ToolResult, ToolUnavailable
from tools.locks import lock_folder
from tools.output import cut_middle
from tools.sandbox.cores import free_core
from tools.sandbox.monty import MontySandbox
from tools.sandbox.process import Bubblewrap, CommandSandbox
from tools.settings import PythonSettings

log = logging.getLogger("hybridlink.tools")


class PythonTool:
    name = "python"
    description = "runs Python code and returns what it prints"

    def __init__(self, settings: PythonSettings | None = None) -> None:
        self.settings = settings or PythonSettings()
        lock_folder()  # If the folder cannot be used, the job is refused now.
        self.sandbox = _working_sandbox(self.settings)

    def __call__(self, argument: str) -> ToolResult:
        with free_core():
            result = self.sandbox.run(argument)
        return ToolResult(cut_middle(result.text, self.settings.max_output_chars), result.status)


@functools.cache
def _working_sandbox(settings: PythonSettings) -> Bubblewrap | CommandSandbox | MontySandbox:
    kind = CommandSandbox if settings.command else MontySandbox if settings.sandbox == "monty" else Bubblewrap
    patient = settings.model_copy(update={"timeout": max(settings.timeout, 60)})
    probe = kind(patient).run("6 * 7")
    if probe.text != "42":
        if settings.sandbox != "auto" or settings.command:
            raise ToolUnavailable(f"the {kind.name} sandbox does not work: {probe.text}")
        _announce_fallback(probe.text)
        kind = MontySandbox
    for module in settings.requires:
        if kind(patient).run(f"import {module}").status != "ok":
            raise ToolUnavailable(
                f"python.requires lists {module!r}, which the {kind.name} sandbox cannot import. "
                "Install it and bubblewrap, or name your own sandbox in python.command"
            )
    return kind(settings)


@functools.cache
def _announce_fallback(reason: str) -> None:
    log.warning("No bubblewrap (%s). Code runs in Monty, a subset of Python without sympy, numpy or fractions.", reason)
