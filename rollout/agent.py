"""`Agent` is the synchronous Python interface to a checkpoint, its prompt and its tools."""

import functools
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, Self

from hybridlink.config.backend import BackendName
from hybridlink.config.generation import Rules, Sampling
from hybridlink.config.loader import validate
from hybridlink.data.toolbox import build_tools
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.markup import last_boxed
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.messages import reply_text
from hybridlink.model.reading import ThoughtReader
from rollout.engine.async_engine import AsyncEngine
from rollout.engine.sequence import Mode, Request, Sequence
from rollout.envs.base import ToolEnvironment
from rollout.episode import Question, make_request, next_turn, run_episode, run_turn, with_readings
from rollout.loading import checked_tools, open_engine
from rollout.options import BackendOptions, Generation
from tools.settings import ToolSettings


def offered_tools(loop: Any) -> Any:
    return ToolEnvironment(loop.tools.values()).schemas(loop.model)


class Agent:
    def __init__(
        self, engine: AsyncEngine, tools: ToolEnvironment | None = None, system_prompt: str | None = None
    ) -> None:
        self._engine, self._tools, self._system_prompt = engine, tools or ToolEnvironment(), system_prompt

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        *,
        tools: Iterable[str | Callable[..., Any]] | None = None,
        tool_settings: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
        device: str | None = None,
        dtype: Literal["float32", "bfloat16"] | None = None,
        backend: BackendName = "hf",
        engine: Mapping[str, Any] | None = None,
        vllm: Mapping[str, Any] | None = None,
    ) -> Self:
        """Load a checkpoint folder or a Hub id. Tools and system prompt default to those it was trained with.

        A tool is a name, a function or a `Tool`. `tool_settings` takes the keys `python`, `search` and `plugins`, and
        `engine` and `vllm` those of the options of these names.
        """
        settings = validate(ToolSettings, tool_settings or {}, "tool_settings")
        given = {"device": device and str(device), "dtype": dtype, "backend": backend}
        options = validate(_Loading, given | {"engine": engine or {}, "vllm": vllm or {}}, "from_pretrained")
        loaded = open_engine(os.fspath(path), options)
        chosen = (loaded.model.agent_config or AgentConfig()).tools if tools is None else tools
        built = build_tools(chosen, settings, all_plugins=tools is None)
        return cls(loaded, checked_tools(loaded.model, built, loaded.settings.tool_threads), system_prompt)

    def run(
        self, question: Question, *, rules: Rules | None = None, sampling: Sampling | None = None, seed: int = 0
    ) -> Episode:
        """`question` is a text, or a list of OpenAI's messages."""
        return self.run_many([question], rules=rules, sampling=sampling, seed=seed)[0]

    def run_many(
        self,
        questions: Iterable[Question],
        *,
        rules: Rules | None = None,
        sampling: Sampling | None = None,
        seed: int = 0,
    ) -> list[Episode]:
        """Answer in one batch. Question i gets `seed + i`, and the answer that it would get alone with that seed."""
        if isinstance(questions, str):
            raise InputError("run_many takes a list of questions, and got one string; for one question, use run")
        requests = (self._request(question, rules, sampling, seed + index) for index, question in enumerate(questions))
        return self._engine.gather(map(self._episode, requests))

    def stream(
        self, question: Question, *, rules: Rules | None = None, sampling: Sampling | None = None, seed: int = 0
    ) -> Generator[str, None, Episode]:
        """The pieces of `Episode.output`, as they are generated. The episode is the generator's return value."""
        with closing(self.chat(rules=rules, sampling=sampling, seed=seed)) as conversation:
            return (yield from conversation.stream(question))

    def chat(self, *, rules: Rules | None = None, sampling: Sampling | None = None, seed: int = 0) -> "Conversation":
        def request(question: Question, turn: int) -> Request:
            return self._request(question, rules, sampling, seed + turn)

        return Conversation(self._engine, self._tools, request, self._readable)

    async def _episode(self, request: Request) -> Episode:
        return self._readable(await run_episode(self._engine, self._tools, request))

    def _request(self, question: Question, rules: Rules | None, sampling: Sampling | None, seed: int) -> Request:
        if isinstance(question, Mapping):
            raise InputError("a question is a text or a list of messages, not one message; for one chat, use run")
        model, tools = self._engine.model, self._tools.schemas(self._engine.model)
        return make_request(model, question, rules or Rules(), sampling or Sampling(), seed, self._system_prompt, tools)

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
    pass


class Conversation:
    """A conversation's turns share one KV cache, so earlier thoughts stay and are not computed again."""

    def __init__(
        self,
        engine: AsyncEngine,
        tools: ToolEnvironment,
        request: Callable[[Question, int], Request],
        finish: Callable[[Episode], Episode],
    ) -> None:
        self._engine, self._tools, self._request, self._finish = engine, tools, request, finish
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
        """Free the KV cache now. Otherwise it goes when the engine needs the room."""

        async def drop() -> None:
            if self._last:
                self._engine.drop(self._last)

        self._engine.run(drop())

    async def _turn(self, message: Question, emit: Callable[[str], None] | None = None) -> Episode:
        request, shown = self._request(message, self._turns), 0
        if self._last:
            assert isinstance(message, str)
            request = next_turn(self._last, message, request)
        sequence = self._engine.add(request, self._tools.tools, keep=True, after=self._last)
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

        episode = await run_turn(self._engine, self._tools, sequence, show if emit else None)
        self._last, self._turns = sequence, self._turns + 1
        return self._finish(episode)
