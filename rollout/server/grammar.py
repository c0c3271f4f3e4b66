"""`response_format` and `tool_choice` as grammars, which llguidance turns into logit masks.

A grammar holds for the text of one round outside its think block. Thinking is free, and latent steps have no mask.
"""

import functools
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

import llguidance.hf
import torch
from llguidance import LLMatcher, LLParserLimits
from torch import Tensor

from hybridlink.episode import Observation, Text
from hybridlink.errors import InputError
from hybridlink.markup import Call
from hybridlink.model.formats import Format
from hybridlink.model.renderer import Renderer
from rollout.engine.sequence import Sequence
from rollout.server import grammar_trial
from rollout.server.protocol import Chat, Function

# As `json.dumps` writes. With free white space, a model can fill its budget with it.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_CALLS = 64  # that a grammar spells out
_PROBE = {"hybridlink_probe": 0}
_GAP = r"/\n{1,2}/?"  # that thinking models leave after `</think>`


class Grammars:
    """Making one takes about a second for a large vocabulary."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self.tokens = llguidance.hf.from_tokenizer(renderer.tokenizer, renderer.size, sorted(renderer.stop_ids))
        added = {*renderer.tokenizer.get_added_vocab().values()} - renderer.stop_ids - {*renderer.anchors}
        special = ",".join(str(token) for token in sorted(added) if self.tokens.is_special_token(token))
        self._anything = f"(/(?s:.+)/ | <[{special}]>)*" if special else "/(?s:.*)/"

    def matcher(self, chat: Chat, format: Format, most_calls: int) -> LLMatcher:
        """For a chat that has a reply schema, must call or must not. `most_calls` is 0 if it has no tool."""
        if chat.must_call:
            _try_apart(_any_of(map(_arguments, chat.callable)))
            field, start = "tool_choice", f"{_GAP} {self._calls(chat, format, most_calls)}"
        elif (schema := chat.reply_schema) is not None:
            _try_apart(_json(schema))
            calls = [f"{self._literal(opener)} {self._anything}" for opener in format.openers] if most_calls else []
            field, start = "response_format", f"{_GAP} {_any_of([_json(schema), *calls])}"
        else:
            openers = _any_of(map(json.dumps, format.openers))
            field, start = "tool_choice", f"WORDS\nWORDS: /(?s:.*)/ & ~(/(?s:.*)/ {openers} /(?s:.*)/)"
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokens, LLMatcher.grammar_from_lark(f"start: {start}\n"), log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InputError(f"`{field}`: the JSON schema cannot be enforced: {_reason(matcher)}")
        return matcher

    def _calls(self, chat: Chat, format: Format, most: int) -> str:
        rule = "\ncall: " + _any_of(self._call(function, format) for function in chat.callable)
        if chat.tool_choice == "required" and chat.parallel_tool_calls and format.parallel and most > 1:
            one, two = (format.write([Call("tool", _PROBE)] * count) for count in (1, 2))
            if two.startswith(one) and two.endswith(one):
                return f"call ({self._literal(two[len(one) : -len(one)])} call){{0,{min(most, _MOST_CALLS) - 1}}}{rule}"
        return f"call{rule}"

    def _call(self, function: Function, format: Format) -> str:
        written = format.write([Call(function.name, _PROBE)])
        before, in_json, after = written.partition(json.dumps(_PROBE))
        if not in_json:  # the template has a syntax of its own for arguments, so only the name is enforced
            start = os.path.commonprefix([written, format.write([Call(function.name, {})])])  # noqa: RUF071
            return f"{self._literal(start)} {self._anything}"
        return f"{self._literal(before)} {_arguments(function)} {self._literal(after)}"

    def _literal(self, text: str) -> str:
        """A string in a grammar matches no special token, such as Qwen's `<tool_call>`; those go by their ids."""
        parts = []
        for special, run in itertools.groupby(self._renderer.encode(text), self.tokens.is_special_token):
            ids = [*run]
            parts += [f"<[{token}]>" for token in ids] if special else [json.dumps(self._renderer.decode(ids))]
        return " ".join(parts)


class Constraint:
    """One sequence's `allowed_tokens`."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._first, self._matcher = matcher, matcher.deep_copy()
        self._segment: int | None = None  # with `_token`, how far the sequence has been read
        self._token, self._thinking, self._may_think = 0, False, True

    def __call__(self, sequence: Sequence) -> Tensor:
        renderer = sequence.renderer
        self._catch_up(sequence)
        if sequence.in_think:
            self._may_think = False
            return torch.ones(renderer.size, dtype=torch.bool).index_fill_(0, torch.tensor([*renderer.stop_ids]), False)
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8) > 0
        if self._matcher.is_error():
            raise InputError(f"the JSON schema cannot be enforced: {_reason(self._matcher)}")
        for anchor in renderer.anchors:
            if anchor >= 0:
                allowed[anchor] = self._may_think and anchor == renderer.think
        return allowed

    def _catch_up(self, sequence: Sequence) -> None:
        for segment in [] if self._segment is None else sequence.segments[self._segment :]:
            if isinstance(segment, Text):
                self._consume(segment.ids, sequence.renderer)
            elif isinstance(segment, Observation):
                self._matcher, self._may_think = self._first.deep_copy(), True
            self._token = 0
        self._consume(sequence.open_ids, sequence.renderer)
        self._segment, self._thinking = len(sequence.segments), sequence.in_think

    def _consume(self, ids: list[int], renderer: Renderer) -> None:
        for token in ids[self._token :]:
            if not self._thinking and token not in renderer.anchors:
                self._matcher.consume_token(token)
                self._may_think = False
        self._token = len(ids)


@functools.lru_cache(64)
def _try_apart(rule: str) -> None:
    command = [sys.executable, "-P", grammar_trial.__file__]
    if subprocess.run(command, input=f"start: {rule}\n".encode(), capture_output=True).returncode:
        raise InputError("the JSON schema cannot be enforced: it is too large; look at its bounds, such as `maxItems`")


def _arguments(function: Function) -> str:
    return _json((function.parameters or {"additionalProperties": False}) | {"type": "object"})


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _STYLE})


def _any_of(rules: Iterable[str]) -> str:
    return f"({' | '.join(rules)})"


def _reason(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:300]
