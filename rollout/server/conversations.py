"""The conversations whose working memory is kept, and which request may go on from which."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hybridlink.episode import Episode, Observation
from hybridlink.markup import Call
from rollout.engine.sequence import Sequence
from rollout.server.protocol import Message, Tool

_LEDGER = 100_000  # keys, of about 300 bytes each


@dataclass(frozen=True)
class Kept:
    sequence: Sequence
    tools: list[Tool]  # those of the client that its prompt shows
    calls: list[tuple[str | None, Call]]  # those that it waits for, by the id that the client was given, if any
    reasoning: str  # of its last reply


class Conversations:
    """Memory holds what the server's tools returned, and messages do not, so equal messages may be two clients'.

    A conversation therefore has two keys, with and without the `reasoning_content` that shows those results. A key
    that has stood for two different sets of results opens neither. The ledger knows that long after the memory is gone.
    """

    def __init__(self, capacity: int, drop: Callable[[Sequence], None]) -> None:
        self._capacity, self._drop = capacity, drop
        self._kept: OrderedDict[bytes, Kept] = OrderedDict()  # by the key with reasoning, least recently used first
        self._ledger: OrderedDict[bytes, tuple[bytes, bytes] | None] = OrderedDict()  # to the results, and that key

    def __len__(self) -> int:
        return len(self._kept)

    def find(self, scope: Any, messages: list[Message]) -> Kept | None:
        """The conversation that ended with the last of these messages. `scope` is all else that must be equal."""
        for key in _keys(scope, messages):
            if not ((entry := self._ledger.get(key)) and (kept := self._kept.get(entry[1]))):
                continue
            # Other reasoning marks another client, though the ledger may never have seen it: it used another server.
            if (messages[-1].reasoning_content or "").strip() in ("", kept.reasoning.strip()):
                self._kept.move_to_end(entry[1])
                return kept
        return None

    def keep(self, scope: Any, messages: list[Message], kept: Kept) -> None:
        exact, plain = _keys(scope, messages)
        results = _digest([result.text for result in Episode(kept.sequence.segments).of_type(Observation)])
        for key in (exact, plain):
            before = self._ledger.pop(key, (results, exact))
            self._ledger[key] = (results, exact) if before and before[0] == results else None
        while len(self._ledger) > max(_LEDGER, 2 * self._capacity):
            self._ledger.popitem(last=False)
        if twin := self._kept.pop(exact, None):
            self._drop(twin.sequence)
        self._kept[exact] = kept
        if len(self._kept) > self._capacity:
            self._drop(self._kept.popitem(last=False)[1].sequence)


def _keys(scope: Any, messages: list[Message]) -> tuple[bytes, bytes]:
    """Clients trim text and write a call's arguments anew, which changes neither."""
    plain = _digest([scope, *map(_essence, messages)])
    return _digest([plain.hex(), *((message.reasoning_content or "").strip() for message in messages)]), plain


def _essence(message: Message) -> list[Any]:
    calls = [(call.id, call.function.name, _parsed(call.function.arguments)) for call in message.tool_calls or ()]
    return [message.role.replace("developer", "system"), message.content.strip(), calls, message.tool_call_id]


def _parsed(arguments: str | dict[str, Any]) -> Any:
    return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
