"""`response_format` and `tool_choice` become grammars, which llguidance turns into logit masks.

A grammar holds for the text of one round outside its think block. Inside the block, only stop tokens are masked.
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

# JSON is spaced as `json.dumps` does it. With free white space, a model can fill its budget with it.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_CALLS = 64  # A grammar spells out at most this many parallel calls.
_PROBE = {"hybridlink_probe": 0}
_GAP = r"/\n{1,2}/?"  # Thinking models leave this gap after `</think>`.


class Grammars:
    """This class compiles grammars for one tokenizer. Building it takes about a second for a large vocabulary."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self.tokens = llguidance.hf.from_tokenizer(renderer.tokenizer, renderer.size, sorted(renderer.stop_ids))
        added = {*renderer.tokenizer.get_added_vocab().values()} - renderer.stop_ids - {*renderer.anchors}
        special = ",".join(str(token) for token in sorted(added) if self.tokens.is_special_token(token))
        self._anything = f"(/(?s:.+)/ | <[{special}]>)*" if special else "/(?s:.*)/"

    def matcher(self, chat: Chat, format: Format, names: list[str], most_calls: int) -> LLMatcher:
        """Compile a chat that has a reply schema, must call a tool, or must not. The model has the tools `names`."""
        lead, answer = _GAP, ""
        if channel := self._renderer.channel:  # The text between the channel's two marks is never matched.
            marks = _any_of([self._literal(channel.opening), self._literal(channel.closing)])
            next_message = f"({self._literal(channel.next_message)})?" if channel.next_message else ""
            lead, answer = f"{marks}? {next_message} {_GAP}", self._literal(channel.answer)
        if chat.must_call:
            _try_apart(_any_of(map(_arguments, chat.callable)))
            field, start = "tool_choice", f"{lead} {self._calls(chat, format, most_calls)}"
        elif (schema := chat.reply_schema) is not None:
            _try_apart(_json(schema))
            calls = self._free_calls(format, names) if names and most_calls else []
            # A paper-format agent begins its reply with this tag. Without it, the `<` would lead into a call.
            answer += f" ({self._literal('<answer>')})?" if format.call_tags else ""
            field, start = "response_format", f"{lead} {_any_of([f'{answer} {_json(schema)}', *calls])}"
        else:
            openers = _any_of(map(json.dumps, format.openers))
            words = f"{lead.removesuffix(_GAP)} {answer} WORDS"
            field, start = "tool_choice", f"{words}\nWORDS: /(?s:.*)/ & ~(/(?s:.*)/ {openers} /(?s:.*)/)"
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokens, LLMatcher.grammar_from_lark(f"start: {start}\n"), log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InputError(f"`{field}`: the JSON schema cannot be enforced: {_reason(matcher)}")
        return matcher

    def _free_calls(self, format: Format, names: list[str]) -> list[str]:
        """Allow any call, but no end token before the engine is sure to take the text for a call."""
        if format.call_tags:
            tags = format.call_tags
            return [f"{self._literal(f'<{tag}>')} {self._anything} {self._literal(f'</{tag}>')}" for tag in tags]
        if format.openers[-1].startswith(("<", "[")):  # After a tag, even a malformed call gets a result.
            return [f"{self._literal(format.openers[-1])} {self._anything}"]
        return [self._call(Function(name=name, parameters={"type": "object"}), format) for name in names]

    def _calls(self, chat: Chat, format: Format, most: int) -> str:
        rule = "\ncall: " + _any_of(self._call(function, format) for function in chat.callable)
        may_repeat = chat.parallel_tool_calls and not (chat.allowed_tools and len(chat.callable) == 1)
        if may_repeat and format.parallel and most > 1:
            single, double = (format.write([Call("tool", _PROBE)] * count) for count in (1, 2))
            if double.startswith(single) and double.endswith(single):
                separator = self._literal(double[len(single) : -len(single)])
                return f"call ({separator} call){{0,{min(most, _MOST_CALLS) - 1}}}{rule}"
        return f"call{rule}"

    def _call(self, function: Function, format: Format) -> str:
        written = format.write([Call(function.name, _PROBE)])
        before, in_json, after = written.partition(json.dumps(_PROBE))
        if not in_json:  # The template has a syntax of its own for arguments, so only the name is enforced.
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
    """This is one sequence's `allowed_tokens`. It returns a mask of shape [vocabulary]."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._first, self._matcher = matcher, matcher.deep_copy()
        self._segment: int | None = None  # This and `_token` say how far the sequence has been read.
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
