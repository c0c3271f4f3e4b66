"""These settings configure tools and environments."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

_TAVILY_MAX_RESULTS = 20
MCP_PREFIX, URL_PREFIXES = "mcp:", ("http://", "https://")


def _absolute(path: Path) -> Path:
    """An absolute path names the same file in a worker that was started in another folder."""
    return Path(os.path.expanduser(path)).absolute()


def _corpus_name(value: Any) -> Any:
    local = isinstance(value, Path) or (isinstance(value, str) and not value.startswith("hf://"))
    return str(_absolute(Path(value))) if local else value


def _reference(text: str, advice: str = "name a function as FILE.py:FUNCTION") -> str:
    file, _, name = text.strip().rpartition(":")
    if not file.endswith((".py", ".pkl")) or not name.isidentifier():
        raise ValueError(advice)
    return f"{_absolute(Path(file))}:{name}"


def _environment(text: Any) -> str:
    text = str(text).strip()
    if text.startswith(URL_PREFIXES):
        return text.rstrip("/")
    if text.startswith(MCP_PREFIX) and (words := shlex.split(text.removeprefix(MCP_PREFIX))):
        return MCP_PREFIX + shlex.join(str(_absolute(Path(word))) if os.path.isfile(word) else word for word in words)
    return _reference(text, "name an environment as FILE.py:CLASS, as mcp:COMMAND, or by an OpenEnv server's URL")


def _environments(value: Any) -> Any:
    if isinstance(value, dict) and value:
        return {str(name): _environment(text) for name, text in value.items()}
    return None if value is None else _environment(value)


def _check_url(url: str, key: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"`{key}` should look like http://HOST:PORT/PATH")
    if "@" in parts.netloc or parts.query:
        raise ValueError(f"`{key}` is saved with the run, so it may hold no login and no query string")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def split_names(value: Any) -> Any:
    """A flag gives names with commas between, or `none`."""
    if not isinstance(value, str):
        return value
    return [name for name in map(str.strip, value.split(",")) if name not in ("", "none")]


ToolNames = Annotated[tuple[str, ...], BeforeValidator(split_names)]
LocalPath = Annotated[Path, AfterValidator(_absolute)]
FunctionReference = Annotated[str, AfterValidator(_reference)]
Command = Annotated[tuple[str, ...], BeforeValidator(lambda text: shlex.split(text) if isinstance(text, str) else text)]
Seconds = Annotated[float, Field(gt=0, le=86400)]


class _Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Shorthand(_Settings):
    """A config may give such a section as a string, which is the value of its first key."""

    @model_validator(mode="before")
    @classmethod
    def _first_key(cls, value: Any) -> Any:
        return {next(iter(cls.model_fields)): value} if isinstance(value, str) else value


class PythonSettings(_Settings):
    sandbox: Literal["auto", "bubblewrap", "monty"] = "auto"
    """Where code runs. `auto` is bubblewrap where that works, and else Monty."""
    command: Command = ()
    """Your own sandbox: a command line that ends in a Python interpreter."""
    requires: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    """Modules that the job needs. If the sandbox lacks one, the job is refused at its start."""
    timeout: Seconds = 10.0
    """Seconds that a call may run. Waiting for a free core does not count."""
    memory_mb: PositiveInt = 2048
    """Memory limit of each process of a call, in MiB."""
    max_processes: PositiveInt = 16
    """Processes and threads that a call may have at once, under bubblewrap."""
    max_output_chars: PositiveInt = 2000
    """Characters of output that the model gets. The middle of longer output is cut."""

    @model_validator(mode="after")
    def _one_sandbox(self) -> Self:
        if self.command and self.sandbox != "auto":
            raise ValueError("give either `sandbox` or `command`, not both")
        return self


class SearchSettings(_Settings):
    backend: Literal["bm25", "tavily", "search_r1"] = "bm25"
    """A local BM25 index, Tavily's web search, or a retrieval server like Search-R1's."""
    top_k: PositiveInt = 5
    """Passages for each query."""
    max_chars: PositiveInt = 500
    """Characters of each passage's text that the model gets."""
    titles: bool = True
    """Put each passage's title before its text. The paper's checkpoints were trained without."""
    corpus: Annotated[str, BeforeValidator(_corpus_name)] | None = None
    """For `bm25`: a file with a passage in each record, local or `hf://`."""
    index_dir: LocalPath | None = None
    """For `bm25`: where indexes are kept. Default: hybridlink/search in the user's cache folder."""
    url: str | None = None
    """The service's endpoint, without a login or a query string. Tavily's has a default."""
    timeout: Seconds = 20.0
    """Seconds for one request to a service."""
    retries: NonNegativeInt = 3
    """Further attempts after a lost connection, a time-out, or the status 408, 429 or 5xx."""
    requests_per_minute: PositiveInt | None = None
    """Rate limit of a service, shared by the processes of a node. Default: 100 for Tavily, and else none."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.backend == "bm25" and self.url:
            raise ValueError("`url` needs a `backend`: search_r1 or tavily")
        if self.backend != "bm25" and self.corpus:
            raise ValueError(f"{self.backend} does not read a `corpus`; give one or the other")
        if self.backend == "search_r1" and not self.url:
            raise ValueError("search_r1 needs the `url` of its /retrieve endpoint")
        if self.backend == "tavily" and self.top_k > _TAVILY_MAX_RESULTS:
            raise ValueError(f"Tavily allows a `top_k` of {_TAVILY_MAX_RESULTS} at most")
        return self

    @model_validator(mode="after")
    def _plain_url(self) -> Self:
        """The URL is checked here because a field's error would quote it, login included."""
        if self.url:
            _check_url(self.url, "url")
        return self


class McpServer(Shorthand):
    command: Annotated[Command, Field(min_length=1)]
    """What starts the server: a list of words, or a line. No shell reads it."""
    cwd: LocalPath = Field(default_factory=Path.cwd)
    """The folder that the server starts in. Default: the current one."""
    env: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    """Names of the environment variables to pass on to the server."""
    processes: PositiveInt = 1
    """Copies of the server in each worker. Each has one call at a time."""

    @model_validator(mode="before")
    @classmethod
    def _names_only(cls, value: Any) -> Any:
        names = _listed(value.get("env", ())) if isinstance(value, dict) else ()
        if not all(isinstance(name, str) and name.isidentifier() for name in names):
            raise ValueError("`env` lists names of variables; their values come from the environment")
        return value


class PluginSettings(_Settings):
    functions: Annotated[tuple[FunctionReference, ...], BeforeValidator(_listed)] = ()
    """Your functions as tools, each as FILE.py:FUNCTION."""
    mcp: Annotated[tuple[McpServer, ...], BeforeValidator(_listed)] = ()
    """MCP servers that speak over stdio, each as its command line or a mapping."""
    timeout: Seconds = 30.0
    """Seconds for a call. Then its process is ended, and the next call starts another."""
    max_output_chars: PositiveInt = 2000
    """Characters of output that the model gets. The middle of longer output is cut."""
    processes: PositiveInt = 4
    """Calls of one function that may run at once."""


class ToolSettings(_Settings):
    """Training configs and the generation options share these keys."""

    python: PythonSettings = PythonSettings()
    """The Python tool and its sandbox."""
    search: SearchSettings = SearchSettings()
    """The search tool."""
    plugins: PluginSettings = PluginSettings()
    """Your own tools."""


class EnvironmentLimits(_Settings):
    timeout: Seconds = 60.0
    """Seconds for one call of a tool, `reset`, `respond` or `get_reward`. Beyond that the episode has failed."""
    processes: PositiveInt = 4
    """Processes of each environment in each worker. Episodes share a class's processes, but not an MCP server's."""
    max_replies: PositiveInt = 30
    """Replies of the agent in one conversation."""
    max_output_chars: PositiveInt = 8000
    """Characters of a tool's output that the model gets. The middle of longer output is cut."""


class EnvironmentSettings(_Settings):
    """Every command that takes an environment has these keys."""

    environment: Annotated[str | dict[str, str] | None, BeforeValidator(_environments)] = None
    """What each episode acts on: FILE.py:CLASS in TRL's convention, mcp:COMMAND, or an OpenEnv server's URL. Or several
    as a mapping from names, of which a row's `environment` column picks one."""
    environment_limits: EnvironmentLimits = EnvironmentLimits()
    """Limits on an environment's time, processes and output."""

    @model_validator(mode="after")
    def _usable_environment(self) -> Self:
        if not self.environment and self.environment_limits != EnvironmentLimits():
            raise ValueError("environment_limits has no effect without an `environment`")
        for reference in self.environment_references:
            if reference.startswith(URL_PREFIXES):
                _check_url(reference, "environment")
        return self

    @property
    def environment_references(self) -> list[str]:
        return [self.environment] if isinstance(self.environment, str) else [*(self.environment or {}).values()]
