"""`Agent` is the synchronous Python interface to a checkpoint, its prompt and its tools."""

import functools
import itertools
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from hybridlink.config.backend import BackendName
from hybridlink.config.generation import Rules, Sampling
from hybridlink.config.loader import validate
from hybridlink.data.problems import Problem
from hybridlink.data.staging import Code, Staging
from hybridlink.data.toolbox import build_tools
from hybridlink.episode import Episode
from hybridlink.errors import InputError, RunStopped
from hybridlink.markup import last_boxed
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.messages import read_messages, reply_text
from hybridlink.model.reading import ThoughtReader
from rollout.engine.async_engine import AsyncEngine
from rollout.engine.sequence import Mode, Sequence
from rollout.envs.base import ToolEnvironment
from rollout.envs.problems import FirstRequest, HostedEnvironment, run_problem
from rollout.episode import (
    Question,
    make_request,
    next_turn,
    run_episode,
    run_turn,
    skip_thinking_if_off,
    with_readings,
)
from rollout.loading import checked_tools, open_engine
from rollout.options import BackendOptions, Generation
from tools.environments.base import EnvironmentFailed
from tools.environments.environments import Environments, open_environments
from tools.settings import EnvironmentSettings, ToolSettings

Row = Mapping[str, Any]  # An environment's `reset` gets these columns.


class Agent:
    def __init__(
        self,
        engine: AsyncEngine,
        tools: ToolEnvironment | None = None,
        system_prompt: str | None = None,
        environments: Environments | None = None,
    ) -> None:
        self._engine, self._tools, self._system_prompt = engine, tools or ToolEnvironment(), system_prompt
        self._environments = environments

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        *,
        tools: Iterable[str | Callable[..., Any]] | None = None,
        tool_settings: Mapping[str, Any] | None = None,
        environment: Code | Mapping[str, Code] | None = None,
        environment_limits: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
        device: str | None = None,
        dtype: Literal["float32", "bfloat16"] | None = None,
        backend: BackendName = "hf",
        engine: Mapping[str, Any] | None = None,
        vllm: Mapping[str, Any] | None = None,
    ) -> Self:
        """Load a checkpoint folder or a Hub id. Tools and system prompt default to those it was trained with.

        A tool is a name, a function or a `Tool`. `tool_settings` takes the keys `python`, `search` and `plugins`, and
        `engine` and `vllm` those of the options of these names. An `environment` is given as in `train_rl`.
        """
        settings = validate(ToolSettings, tool_settings or {}, "tool_settings")
        given = {"device": device and str(device), "dtype": dtype, "backend": backend}
        options = validate(_Loading, given | {"engine": engine or {}, "vllm": vllm or {}}, "from_pretrained")
        environments = _open_environments(environment, environment_limits or {})
        loaded = open_engine(os.fspath(path), options)
        trained_with = (loaded.model.agent_config or AgentConfig()).tools
        default_tools = environments.others(trained_with) if environments else trained_with
        built = build_tools(default_tools if tools is None else tools, settings, all_plugins=tools is None)
        checked = checked_tools(loaded.model, built, loaded.settings.tool_threads, environments)
        return cls(loaded, checked, system_prompt, environments)

    def run(
        self,
        question: Question,
        *,
        rules: Rules | None = None,
        sampling: Sampling | None = None,
        seed: int = 0,
        row: Row | None = None,
    ) -> Episode:
        """`question` is a text, or a list of OpenAI's messages. An environment is reset with the columns of `row`."""
        return self.run_many([question], rules=rules, sampling=sampling, seed=seed, rows=[row or {}])[0]

    def run_many(
        self,
        questions: Iterable[Question],
        *,
        rules: Rules | None = None,
        sampling: Sampling | None = None,
        seed: int = 0,
        rows: Iterable[Row] | None = None,
    ) -> list[Episode]:
        """Answer in one batch. Question i gets `seed + i`, and the answer that it would get alone with that seed."""
        if isinstance(questions, str):
            raise InputError("run_many takes a list of questions, and got one string; for one question, use run")
        pairs = zip(questions, itertools.repeat({}) if rows is None else rows, strict=rows is not None)
        return self._engine.gather(
            self._episode(question, row, self._first_request(rules, sampling, seed + index))
            for index, (question, row) in enumerate(pairs)
        )

    def stream(
        self,
        question: Question,
        *,
        rules: Rules | None = None,
        sampling: Sampling | None = None,
        seed: int = 0,
        row: Row | None = None,
    ) -> Generator[str, None, Episode]:
        """Yield the pieces of one reply's `Episode.output` as they are generated, and return the episode."""
        with closing(self.chat(rules=rules, sampling=sampling, seed=seed, row=row)) as conversation:
            return (yield from conversation.stream(question))

    def chat(
        self, *, rules: Rules | None = None, sampling: Sampling | None = None, seed: int = 0, row: Row | None = None
    ) -> "Conversation":
        """Start a conversation. An environment keeps its state through it, and the caller plays the user."""
        self._check_row(row)
        return Conversation(self, row or {}, lambda turn: self._first_request(rules, sampling, seed + turn))

    async def _episode(self, question: Question, row: Row, request: FirstRequest) -> Episode:
        engine, tools = self._engine, self._tools
        self._check_row(row)
        if isinstance(question, Mapping):
            raise InputError("a question is a text or a list of messages, not one message; for one chat, use run")
        if self._environments:
            episode = await run_problem(engine, tools, self._environments, _problem(question, row), request)
        else:
            episode = await run_episode(engine, tools, request(question, tools.schemas(engine.model)))
        return self._readable(episode)

    def _check_row(self, row: Row | None) -> None:
        if row and not self._environments:
            raise InputError("a row is for an environment's `reset`, and this agent has no environment")

    def _first_request(self, rules: Rules | None, sampling: Sampling | None, seed: int) -> FirstRequest:
        settings = rules or Rules(), sampling or Sampling(), seed, self._system_prompt
        return lambda question, schemas: make_request(self._engine.model, question, *settings, schemas)

    @functools.cached_property
    def _reader(self) -> ThoughtReader:
        return ThoughtReader(self._engine.model)

    def _readable(self, episode: Episode) -> Episode:
        """Add the episode's answer and its decoded thoughts."""
        episode = with_readings(episode, self._reader, self._engine.model.renderer)
        reply = reply_text(episode)
        boxed = last_boxed(reply) if episode.format == "paper" else None
        return replace(episode, answer=boxed or (reply if episode.end in ("eos", "stop") else None))


class _Loading(BackendOptions, Generation):
    """`from_pretrained` validates its back end and its engine with these options."""


def _open_environments(environment: Code | Mapping[str, Code] | None, limits: Mapping[str, Any]) -> Environments | None:
    """A class that no file defines is pickled into a folder, which lasts as long as its processes may need it."""
    if environment is None and not limits:
        return None
    folder = tempfile.TemporaryDirectory(prefix="hybridlink-")
    values = Staging(Path(folder.name)).environment(environment) | {"environment_limits": limits}
    environments = open_environments(validate(EnvironmentSettings, values, "from_pretrained"))
    weakref.finalize(environments, folder.cleanup)
    return environments


def _problem(question: Question, row: Row) -> Problem:
    """As in TRL, `reset` also gets the column `prompt`, and its text is added to the last user message."""
    messages = [{"role": "user", "content": question}] if isinstance(question, str) else read_messages(question)
    columns = {"prompt": question if isinstance(question, str) else [*messages], **row}
    last = messages.pop()["content"] if messages and messages[-1]["role"] == "user" else ""
    return Problem("", last, (), history=(*messages,), row=columns)


class Conversation:
    """A conversation's turns share one KV cache, so earlier thoughts stay and are not computed again."""

    def __init__(self, agent: Agent, row: Row, request: Callable[[int], FirstRequest]) -> None:
        """`request(turn)` renders a message with the settings and the seed of that turn."""
        self._agent, self._engine, self._row, self._request = agent, agent._engine, row, request
        self._env: ToolEnvironment | HostedEnvironment = agent._tools
        self._last: Sequence | None = None
        self._turns = 0

    def send(self, message: str, on_text: Callable[[str], None] | None = None) -> Episode:
        """Return the whole conversation after the reply. `on_text` gets the reply piece by piece."""
        if on_text is None:
            return self._engine.run(self._turn(message))
        with closing(self.stream(message)) as pieces:
            while True:
                try:
                    piece = next(pieces)
                except StopIteration as end:
                    return end.value
                on_text(piece)

    def stream(self, message: Question) -> Generator[str, None, Episode]:
        """Yield the reply piece by piece, and return the conversation. A reader that leaves stops the reply."""
        return self._engine.stream(functools.partial(self._turn, message))

    def close(self) -> None:
        """Close the environment, and free the KV cache now. Otherwise it goes when the engine needs the room."""
        self._env.close()

        async def drop() -> None:
            if self._last:
                self._engine.drop(self._last)

        if not sys.is_finalizing():  # By then, the engine's thread no longer runs.
            self._engine.run(drop())

    async def _turn(self, message: Question, emit: Callable[[str], None] | None = None) -> Episode:
        try:
            return await self._reply(message, emit)
        except EnvironmentFailed as error:
            raise RunStopped(f"the environment failed in {error}") from None
        finally:
            if not self._last:  # The first message failed, so the next one gets a new session.
                self._env.close()

    async def _reply(self, message: Question, emit: Callable[[str], None] | None) -> Episode:
        if not self._last and (environments := self._agent._environments):
            problem = _problem(message, self._row)
            self._env = HostedEnvironment(environments, problem.row, self._agent._tools)
            message = problem.prompt(await self._env.reset() or "")
        request, shown = self._request(self._turns)(message, self._env.schemas(self._engine.model)), 0
        if self._last:
            assert isinstance(message, str)
            request = skip_thinking_if_off(self._engine.model, next_turn(self._last, message, request))
        sequence = self._engine.add(request, self._env.tools, keep=True, after=self._last)
        if sequence.end == "invalid:prompt_overflow":
            length = len(sequence.ids)
            raise InputError(f"the prompt takes {length} positions or more, which is more than the context holds")

        def show(_: Sequence) -> None:
            nonlocal shown
            text = sequence.episode().output
            ends_mid_character = sequence.mode is not Mode.DONE and text.endswith("\ufffd")
            if emit and len(text) > shown and not ends_mid_character:
                emit(text[shown:])
                shown = len(text)

        episode = await run_turn(self._engine, self._env, sequence, show if emit else None)
        self._last, self._turns = sequence, self._turns + 1
        return self._agent._readable(episode)
