"""The Python interface: a checkpoint with its prompt and its tools."""

import functools
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, Self

from hybridlink.config.backend import BackendName
from hybridlink.config.generation import Rules, Sampling
from hybridlink.config.loader import validate
from hybridlink.data.toolbox import build_tools, tool_schemas
from hybridlink.episode import Episode, Thought
from hybridlink.errors import InputError
from hybridlink.markup import last_boxed
from hybridlink.model.formats import format_of
from hybridlink.model.hybrid import AgentConfig, HybridModel
from hybridlink.model.messages import Message, Schema, read_messages, read_schemas, reply_text
from hybridlink.model.reading import ThoughtReader
from rollout.engine.sequence import Mode, Request, Sequence
from rollout.envs.loop import AgentLoop
from rollout.envs.rollout import next_turn
from rollout.loading import load_engine
from rollout.options import BackendOptions, Generation
from tools.settings import ToolSettings

Question = str | Iterable[Mapping[str, Any]]  # a text, or OpenAI's messages
_CHARACTERS_PER_POSITION = 16  # several times what a token holds in any ordinary text


def make_request(
    model: HybridModel,
    question: Question,
    rules: Rules,
    sampling: Sampling,
    seed: int,
    system: str | None = None,
    tools: Iterable[Mapping[str, Any]] | None = None,
) -> Request:
    """A first turn as the checkpoint was trained to see it. One without a trained link stays in text.

    `question` may be OpenAI's messages, whose system message replaces `system`. `tools` are JSON schemas for the
    prompt to show; with them, a model that HybridSFT has not touched calls tools as its chat template does.
    """
    schemas = None if tools is None else read_schemas(tools)
    agent_config = model.agent_config or AgentConfig(text_only=True, format="chat" if schemas else "paper")
    if schemas is None:
        schemas = tool_schemas(agent_config.tools) if agent_config.format == "chat" else []
    messages: list[Message] = (
        [{"role": "user", "content": question}] if isinstance(question, str) else read_messages(question)
    )
    system = agent_config.system_prompt if system is None else system
    if has_own := bool(messages and messages[0]["role"] == "system"):
        system = messages.pop(0)["content"]
    if (system := agent_config.with_density(system, rules.density)) or has_own:
        messages.insert(0, {"role": "system", "content": system})
    context = min(model.max_context, rules.max_context or model.max_context)
    render = format_of(model.renderer, agent_config.format).prompt
    start = [message | {"content": message["content"][: _CHARACTERS_PER_POSITION * context]} for message in messages]
    prompt = render(start, schemas)
    if start != messages:  # if the starts alone overflow, tokenising the rest would only hold up the batch
        overflows, text = len(prompt.ids) > 2 * context, question if isinstance(question, str) else prompt.text
        prompt = replace(prompt, text=text) if overflows else render(messages, schemas)
    return Request(
        prompt, rules.model_copy(update={"text_only": rules.text_only or agent_config.text_only}), sampling, seed
    )


def offered_tools(loop: AgentLoop) -> list[Schema] | None:
    """The loop's own tools for `make_request`. None in the paper's format, where the system prompt has them."""
    agent_config = loop.model.agent_config
    return tool_schemas(loop.tools.values()) if agent_config and agent_config.format == "chat" else None


class Agent:
    def __init__(self, engine: AgentLoop, system_prompt: str | None = None) -> None:
        self._engine = engine
        self._system_prompt = system_prompt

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
        loop = load_engine(os.fspath(path), options, with_tools=False)
        chosen = (loop.model.agent_config or AgentConfig()).tools if tools is None else tools
        loop.use_tools(build_tools(chosen, settings, all_plugins=tools is None))
        return cls(loop, system_prompt)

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
        return [*map(self._readable, self._engine.generate(requests))]

    def stream(
        self, question: Question, *, rules: Rules | None = None, sampling: Sampling | None = None, seed: int = 0
    ) -> Generator[str, None, Episode]:
        """The pieces of `Episode.output`, as they are generated. The episode is the generator's return value."""
        sequence = self._engine.submit(self._request(question, rules, sampling, seed))
        yield from _pieces(self._engine, sequence)
        return self._readable(sequence.episode())

    def chat(self, *, rules: Rules | None = None, sampling: Sampling | None = None, seed: int = 0) -> "Conversation":
        def request(question: str, turn: int) -> Request:
            return self._request(question, rules, sampling, seed + turn)

        return Conversation(self._engine, request, self._readable)

    def _request(self, question: Question, rules: Rules | None, sampling: Sampling | None, seed: int) -> Request:
        if isinstance(question, Mapping):
            raise InputError("a question is a text or a list of messages, not one message; for one chat, use run")
        model, tools = self._engine.model, offered_tools(self._engine)
        return make_request(model, question, rules or Rules(), sampling or Sampling(), seed, self._system_prompt, tools)

    @functools.cached_property
    def _reader(self) -> ThoughtReader:
        return ThoughtReader(self._engine.model)

    def _readable(self, episode: Episode) -> Episode:
        """With its answer and its decoded thoughts."""
        decode, segments = self._engine.model.renderer.decode, [*episode.segments]
        for index, part in enumerate(segments):
            if isinstance(part, Thought) and part.latents is not None and part.steps:
                readings = tuple(decode(reading.ids) for reading in self._reader.read(part.latents))
                segments[index] = replace(part, readings=readings)
        reply = reply_text(episode)
        boxed = last_boxed(reply) if episode.format == "paper" else None
        return replace(episode, segments=segments, answer=boxed or (reply if episode.end in ("eos", "stop") else None))


class _Loading(BackendOptions, Generation):
    pass


class Conversation:
    """Turns on one KV cache: what was thought in earlier turns stays, and is not computed again."""

    def __init__(
        self,
        engine: AgentLoop,
        request: Callable[[str, int], Request],
        finish: Callable[[Episode], Episode] = lambda episode: episode,
    ) -> None:
        self._engine, self._request, self._finish = engine, request, finish
        self._last: Sequence | None = None
        self._turns = 0

    def send(self, message: str, on_text: Callable[[str], None] | None = None) -> Episode:
        """The whole conversation after the reply. `on_text` gets the reply piece by piece."""
        request = self._request(message, self._turns)
        if self._last:
            request = next_turn(self._last, message, request)
        sequence = self._engine.submit(request, keep=True, after=self._last)
        with closing(_pieces(self._engine, sequence, wanted=on_text is not None)) as pieces:
            for piece in pieces:
                assert on_text
                on_text(piece)
        self._last, self._turns = sequence, self._turns + 1
        return self._finish(sequence.episode())

    def close(self) -> None:
        """Free the memory now. Otherwise it goes when the engine needs the room."""
        if self._last:
            self._engine.drop(self._last)


def _pieces(engine: AgentLoop, sequence: Sequence, wanted: bool = True) -> Generator[str, None, None]:
    """Step the engine until the sequence ends. If the reader leaves before that, the sequence is dropped."""
    if sequence.end == "invalid:prompt_overflow":
        raise InputError(
            f"the prompt takes {len(sequence.ids)} positions or more, which is more than the context holds"
        )
    shown, done = 0, False
    try:
        while not done:
            if sequence.mode is not Mode.DONE:
                engine.step()
            done = sequence.mode is Mode.DONE
            text = sequence.episode().output if wanted else ""
            if len(text) > shown and (done or not text.endswith("\ufffd")):  # half a character
                yield text[shown:]
                shown = len(text)
    except BaseException:
        engine.drop(sequence)
        raise
