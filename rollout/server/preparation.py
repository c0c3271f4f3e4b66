"""From a chat to the engine's request: the slow part, which runs beside the engine."""

import functools
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

from llguidance import LLMatcher

from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.model.formats import format_of
from rollout.agent import make_request, offered_tools
from rollout.engine.sequence import Mode, Request
from rollout.envs.loop import AgentLoop
from rollout.options import Generation
from rollout.server.grammar import Constraint, Grammars
from rollout.server.protocol import Chat, Message

# Where each effort lies between a checkpoint's lowest density, which is the most accurate, and its highest.
_EFFORTS = {"high": 0, "medium": 0.5, "low": 1, "minimal": 1}
MANY_MESSAGES = 128  # each is tokenised apart, so beyond this their number costs more than their length


@dataclass(frozen=True)
class Prepared:
    request: Request  # from the text alone, as is needed when the earlier thoughts are lost, or were never ours
    matcher: LLMatcher | None

    def choice(self, index: int) -> Request:
        constraint = Constraint(self.matcher) if self.matcher else None
        return replace(self.request, seed=self.request.seed + index, allowed_tokens=constraint)


class Preparer:
    def __init__(self, engine: AgentLoop, options: Generation) -> None:
        self._engine, self._options = engine, options
        self._has_masks = bool(engine.hf and Mode.TEXT in engine.hf.modes)

    @functools.cached_property
    def grammars(self) -> Grammars:
        return Grammars(self._engine.model.renderer)

    def is_constrained(self, chat: Chat) -> bool:
        return chat.must_call or chat.reply_schema is not None or (chat.must_not_call and self._has_masks)

    def prepare(self, chat: Chat) -> Prepared:
        if self.is_constrained(chat) and not self._has_masks:
            raise InputError("`response_format` and a `tool_choice` that forces a call need --backend hf")
        for start in _starts(chat.messages):  # if one overflows, tokenising the rest would only slow the engine
            self._fitting(chat.model_copy(update={"messages": start}))
        request, model = self._fitting(chat), self._engine.model
        if chat.logprobs:
            self.grammars  # noqa: B018  (it knows each token's bytes, and is not to be made in the engine's thread)
        if not self.is_constrained(chat):
            return Prepared(request, None)
        may_call = request.uses_tools and bool(chat.tools or self._engine.tools)
        format = format_of(model.renderer, request.prompt.format)
        return Prepared(request, self.grammars.matcher(chat, format, request.rules.max_tool_calls * may_call))

    def _fitting(self, chat: Chat) -> Request:
        try:
            request = self._request(chat)
        except RecursionError:
            raise InputError("the arguments of a tool call are nested too deeply") from None
        length = Episode([request.prompt]).length
        if length >= min(self._engine.model.max_context, self._options.max_context or length + 1):
            raise too_long(length)
        return request

    def _request(self, chat: Chat) -> Request:
        options = self._options
        budget = min(options.budget, chat.max_completion_tokens or chat.max_tokens or options.budget)
        rules = options.rules.model_copy(update={"budget": budget, **self._effort(chat.reasoning_effort)})
        sampling = options.sampling.model_copy(update=chat.sampling)
        seed = secrets.randbits(62) if chat.seed is None else chat.seed
        tools = offered_tools(self._engine)
        if own := {tool.function.name: tool.model_dump() for tool in chat.tools}:
            tools = [*(tool for tool in tools or () if tool["function"]["name"] not in own), *own.values()]
        messages = [message.model_dump() for message in chat.messages]
        return replace(
            make_request(self._engine.model, messages, rules, sampling, seed, options.system_prompt, tools),
            uses_tools=not chat.must_not_call,
            stop=(*filter(None, chat.stop),),
            frequency_penalty=chat.frequency_penalty or 0.0,
            presence_penalty=chat.presence_penalty or 0.0,
            top_logprobs=chat.top_logprobs or 0,
        )

    def _effort(self, effort: str | int | None) -> dict[str, int]:
        """The rules that it changes."""
        if effort is None:
            return {}
        if isinstance(effort, int):
            return {"density": effort}
        if effort not in _EFFORTS:
            return {"text_only": True}
        densities = config.densities if (config := self._engine.model.agent_config) else ()
        return {"density": densities[int(_EFFORTS[effort] * (len(densities) - 1))]} if densities else {}


def _starts(messages: list[Message]) -> Iterator[list[Message]]:
    """Ever longer ones, up to half of the messages. Each ends where a reply begins, so its ids begin the whole's."""
    least = MANY_MESSAGES
    for end in range(least, len(messages) // 2):
        if end >= least and messages[end].role == "assistant" != messages[end - 1].role:
            yield messages[:end]
            least = 2 * end


def too_long(positions: int) -> InputError:
    return InputError(f"the messages take {positions} positions or more, which is more than the context holds")
