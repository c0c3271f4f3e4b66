"""Tokenising a chat and compiling its grammar are slow, so they happen here, off the engine's thread."""

import functools
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from llguidance import LLMatcher

from hybridlink.config.generation import Rules
from hybridlink.errors import InputError
from hybridlink.model.formats import format_of
from hybridlink.model.renderer import Renderer
from rollout.engine.async_engine import AsyncEngine
from rollout.engine.sequence import Request
from rollout.envs.base import ToolEnvironment
from rollout.envs.problems import HostedEnvironment
from rollout.episode import make_request, skip_thinking_if_off
from rollout.options import Generation
from rollout.server.errors import context_exceeded
from rollout.server.grammar import Constraint, Grammars
from rollout.server.protocol import Chat

Tools = ToolEnvironment | HostedEnvironment  # The server runs these tools itself.
MANY = 128  # Beyond this many messages or tools, their number costs more time than their length.
# An effort raises the default confidence to this power, so more effort never gives a lower confidence.
_CONFIDENCE_POWERS = {"minimal": 6, "low": 3, "medium": 1, "high": 0.3, "xhigh": 0.1, "max": 0}
# An effort lies here between a checkpoint's lowest density, which is the most accurate, and its highest.
_DENSITY_PLACES = {"high": 0, "medium": 0.5, "low": 1, "minimal": 1}
_CHANNEL_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high", "text": "medium"}


@dataclass(frozen=True)
class Prepared:
    request: Request  # It is built from the messages' text alone, without earlier thoughts.
    matcher: LLMatcher | None
    preamble: object  # The system prompt and the template's arguments decide how a conversation begins.

    def choice(self, index: int) -> Request:
        constraint = Constraint(self.matcher) if self.matcher else None
        return replace(self.request, seed=self.request.seed + index, allowed_tokens=constraint)


class Preparer:
    def __init__(self, engine: AsyncEngine, options: Generation) -> None:
        self._model, self._options = engine.model, options
        limits = [backend.context for backend in (engine.core.hf, engine.core.backend) if backend]
        self.context = min(engine.model.max_context, *limits, options.max_context or engine.model.max_context)

    @functools.cached_property
    def grammars(self) -> Grammars:
        return Grammars(self._model.renderer)

    def is_constrained(self, chat: Chat) -> bool:
        return chat.must_call or chat.reply_schema is not None or chat.must_not_call

    def prepare(self, chat: Chat, tools: Tools) -> Prepared:
        for start in _starts(chat):  # If a start overflows, tokenising the rest would only slow the engine.
            self._fitting(start, tools)
        request = self._fitting(chat, tools)
        if chat.logprobs:
            self.grammars  # noqa: B018  (It knows each token's bytes, and is too slow to build on the engine's thread.)
        matcher = None
        if self.is_constrained(chat):
            names = [*tools.tools, *(function.name for function in chat.callable)] * request.uses_tools
            format = format_of(self._model.renderer, request.prompt.format, request.rules.chat_template_kwargs)
            matcher = self.grammars.matcher(chat, format, names, request.rules.max_tool_calls)
        system = [message for message in request.prompt.messages[:1] if message["role"] == "system"]
        return Prepared(request, matcher, [system, self._renderer(request.rules).preamble()])

    def follow_up(self, request: Request, question: str, last_id: int) -> Request:
        """Replace the request's prompt with a question that follows the token `last_id`."""
        prompt = self._renderer(request.rules).follow_up(question, last_id)
        return skip_thinking_if_off(self._model, replace(request, prompt=prompt))

    def _renderer(self, rules: Rules) -> Renderer:
        renderer = self._model.renderer
        return renderer.with_kwargs(rules.chat_template_kwargs) if rules.chat_template_kwargs else renderer

    def _fitting(self, chat: Chat, tools: Tools) -> Request:
        try:
            request = self._request(chat, tools)
        except RecursionError:
            raise InputError("the arguments of a tool call are nested too deeply") from None
        if len(request.prompt.ids) >= self.context:
            raise context_exceeded(len(request.prompt.ids), self.context)
        return request

    def _request(self, chat: Chat, server_tools: Tools) -> Request:
        options = self._options
        budget = min(options.budget, chat.max_completion_tokens or chat.max_tokens or options.budget)
        rules = options.rules.model_copy(update={"budget": budget, **self._thinking(chat)})
        sampling = options.sampling.model_copy(update=chat.sampling)
        seed = secrets.randbits(62) if chat.seed is None else chat.seed
        tools = server_tools.schemas(self._model)
        if own := {tool.function.name: tool.model_dump() for tool in chat.tools}:
            tools = [*(tool for tool in tools or () if tool["function"]["name"] not in own), *own.values()]
        messages = [message.model_dump() for message in chat.messages]
        request = make_request(self._model, messages, rules, sampling, seed, options.system_prompt, tools)
        return replace(
            request,
            uses_tools=not chat.must_not_call,
            stop=(*filter(None, chat.stop),),
            frequency_penalty=chat.frequency_penalty or 0.0,
            presence_penalty=chat.presence_penalty or 0.0,
            top_logprobs=chat.top_logprobs or 0,
        )

    def _thinking(self, chat: Chat) -> dict[str, Any]:
        """Return the rules that `reasoning_effort`, `confidence` and the template's arguments change."""
        effort, config = chat.reasoning_effort, self._model.agent_config
        rules, kwargs = dict[str, Any](), {**self._options.chat_template_kwargs}
        merges = bool(config and config.lookahead and not config.text_only)
        if isinstance(effort, str) and self._model.renderer.channel:
            kwargs["reasoning_effort"] = _CHANNEL_EFFORTS.get(effort, effort)
        if isinstance(effort, int):
            rules["density"] = effort
        elif effort == "none":
            kwargs["enable_thinking"] = False
        elif config and merges and effort in _CONFIDENCE_POWERS:
            default = config.confidence if self._options.confidence is None else self._options.confidence
            rules["confidence"] = default ** _CONFIDENCE_POWERS[effort]
        elif effort in _DENSITY_PLACES:
            if config and config.densities:
                rules["density"] = config.densities[int(_DENSITY_PLACES[effort] * (len(config.densities) - 1))]
        elif effort:
            rules["text_only"] = True
        if chat.confidence is not None:
            if not merges:
                raise InputError("`confidence`: this model does not merge thoughts with the lookahead link")
            rules["confidence"] = chat.confidence
        if chat.enable_thinking is not None:
            kwargs["enable_thinking"] = chat.enable_thinking
        return rules | {"chat_template_kwargs": kwargs | chat.chat_template_kwargs}


def _starts(chat: Chat) -> Iterator[Chat]:
    """Yield ever longer starts of the chat, with up to half of its tools or of its messages."""
    count, messages = MANY, chat.messages
    while count < len(chat.tools) // 2:
        yield chat.model_copy(update={"tools": chat.tools[:count], "messages": []})
        count *= 2
    count = MANY
    for end in range(count, len(messages) // 2):
        if end >= count and messages[end].role == "assistant" != messages[end - 1].role:  # No call loses its result.
            yield chat.model_copy(update={"messages": messages[:end]})
            count = 2 * end
