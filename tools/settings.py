"""Settings of the built-in tools."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

# Absolute, so that it names the same file in a worker that was started in another folder.
LocalPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())]


class PythonSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    sandbox: Literal["auto", "bubblewrap", "monty"] = "auto"
    command: tuple[str, ...] = ()  # the user's own sandbox: a command line that ends in a Python interpreter
    requires: tuple[str, ...] = ()  # modules that the job cannot do without
    timeout: PositiveFloat = 10.0
    memory_mb: PositiveInt = 2048
    max_processes: PositiveInt = 16
    max_output_chars: PositiveInt = 2000

    @model_validator(mode="after")
    def _one_sandbox(self) -> Self:
        if self.command and self.sandbox != "auto":
            raise ValueError("give either `sandbox` or `command`, not both")
        return self


class SearchSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    corpus: LocalPath | None = None
    top_k: PositiveInt = 5
    max_chars: PositiveInt = 500  # of each passage's text
    index_dir: LocalPath | None = None  # default: hybridlink/search in the user's cache folder


class ToolSettings(BaseModel):
    """The keys that a training config and the generation options have in common."""

    python: PythonSettings = PythonSettings()
    search: SearchSettings = SearchSettings()
