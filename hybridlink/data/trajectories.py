"""Trajectories are the data of SFT. This module reads them and turns them into gold episodes."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from hybridlink import markup
from hybridlink.config.loader import validate
from hybridlink.data.io.rows import QUESTION_COLUMNS, Row, unpack
from hybridlink.episode import Episode, Observation, Prompt, Segment, Text, Thought
from hybridlink.errors import InputError, check_format_version
from hybridlink.markup import END_LATENT, END_RESULT, LATENT, RESULT, THINK
from hybridlink.model.formats import Format, format_of
from hybridlink.model.messages import read_schemas
from hybridlink.model.renderer import Renderer
from tools.base import Schema, ToolResult

FORMAT_VERSION = 2  # A trajectory in the chat format has this version, and one in the paper's has 1.
_ANCHOR = re.compile(f"({'|'.join(markup.ANCHORS)})")
_UNSPOKEN = re.compile(f"{LATENT}.*?{END_LATENT}|{THINK}|{markup.END_THINK}", re.DOTALL)
_CALL_END = re.compile(rf"</({'|'.join(markup.CALL_TAGS)})>")


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)


class Round(_Record):
    assistant: str
    tool_result: str | None = None
    weight: Literal[0, 1] | None = None  # A round of weight 0 is context, and takes no loss.

    @property
    def call(self) -> markup.Call | None:
        end = _CALL_END.search(self.assistant)
        return markup.parse_call(self.assistant, end[1]) if end else None

    @property
    def before_call(self) -> str:
        """This is the text before the round's call, or all of it if there is no call."""
        return self.assistant.rpartition(f"<{markup.call_tag(self.call.tool)}>")[0] if self.call else self.assistant

    @property
    def output(self) -> str:
        """This is the tool's result without its tags."""
        return (self.tool_result or "").strip().removeprefix(RESULT).removesuffix(END_RESULT)

    @property
    def calls(self) -> list[markup.Call]:
        return [self.call] if self.call else []

    @property
    def outputs(self) -> list[str]:
        return [self.output] if self.call else []

    def fault(self, last: bool, last_turn: bool) -> str | None:
        """Say why the engine could never generate this round, or return None if it could."""
        if fault := _span_fault(self.assistant):
            return fault
        end = _CALL_END.search(self.assistant)
        if end and self.assistant[end.end() :].strip():
            return f"text follows {end[0]}; a tool call must end its round"
        if self.call != Round(assistant=_UNSPOKEN.sub("", self.assistant)).call:
            return "a tool call cannot hold a think tag or a latent span"
        if self.call and self.call.problem:
            return self.call.problem
        if bool(end) != (self.tool_result is not None and not last):
            needed = "a tool call needs a `tool_result` and a round after it"
            return needed if end else "a `tool_result` without a tool call"
        if not end and (not last or self.tool_result):
            return "only the last round goes without a tool call, and it has no `tool_result`"
        return None

    def text(self, opens_think: bool) -> str:
        """Return the part of `assistant` that the model writes. The template may have opened the think block."""
        text = self.assistant.rstrip() if self.call else self.assistant
        return re.sub(rf"^{THINK}\n?", "", text) if opens_think else text

    def ending(self, form: Format) -> tuple[list[int], list[Text | Observation]]:
        """Return the ids that the model writes after `text`, and the segments that follow them."""
        if not self.call:
            return [form.renderer.end_of_turn], []
        return [], [*form.observations([self.call], [ToolResult(self.output)], -1)]


class ToolCall(_Record):
    name: str = Field(min_length=1)
    arguments: Annotated[dict[str, Any], BeforeValidator(unpack)] = Field(default_factory=dict)
    result: str | None = None  # A trajectory may end with calls that have no result.


class ChatRound(Round):
    """A chat round is one assistant message. Its calls are data, which the chat template writes in its own syntax."""

    assistant: str = ""
    tool_calls: list[ToolCall] | None = None

    @property
    def call(self) -> None:
        return None

    @property
    def calls(self) -> list[markup.Call]:
        return [markup.Call(call.name, call.arguments) for call in self.tool_calls or ()]

    @property
    def outputs(self) -> list[str]:
        return [call.result for call in self.tool_calls or () if call.result is not None]

    def fault(self, last: bool, last_turn: bool) -> str | None:
        if fault := _span_fault(self.assistant):
            return fault
        if self.assistant.rfind(THINK) > self.assistant.rfind(markup.END_THINK):
            return f"{THINK} is never closed"
        if self.tool_result is not None:
            return "in the chat format, a result is the `result` of one of the `tool_calls`"
        answered = [call.result is not None for call in self.tool_calls or ()]
        if not answered:
            return None if last else "only the last round goes without `tool_calls`"
        if (last and not last_turn) or (not all(answered) and (any(answered) or not last)):
            return "each call needs a `result` and a round after it, unless the trajectory ends there"
        return None

    def text(self, opens_think: bool) -> str:
        thinks = self.assistant.lstrip().startswith(THINK)
        return markup.END_THINK + self.assistant if opens_think and not thinks else super().text(opens_think)

    def ending(self, form: Format) -> tuple[list[int], list[Text | Observation]]:
        if not (calls := self.calls):
            return super().ending(form)
        results = [*map(ToolResult, self.outputs)]
        first, *others = form.batches(len(calls))
        after_words = bool(self.assistant.rpartition(markup.END_THINK)[2].strip())
        ids = form.call_ids(calls[first], after_words)
        if not results:
            return ids, []
        segments: list[Text | Observation] = [*form.observations(calls[first], results[first], ids[-1])]
        for batch in others:
            more = form.call_ids(calls[batch], after_words=False)
            segments += [form.renderer.text(more), *form.observations(calls[batch], results[batch], more[-1])]
        return ids, segments


class Turn(_Record):
    question: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    rounds: list[Round] = Field(min_length=1)


class ChatTurn(Turn):
    # It is empty if the assistant speaks first.
    question: Annotated[str, StringConstraints(strip_whitespace=True)] = ""
    rounds: list[ChatRound] = Field(min_length=1)  # type: ignore[assignment]


class Trajectory(_Record):
    format_name: ClassVar[markup.FormatName] = "paper"
    system: str | None = None
    turns: list[Turn] = Field(min_length=1)

    @property
    def schemas(self) -> list[Schema]:
        return []

    def rounds(self) -> Iterator[Round]:
        return (step for turn in self.turns for step in turn.rounds)

    @property
    def has_empty_span(self) -> bool:
        return any(re.search(rf"{LATENT}\s*{END_LATENT}", step.assistant) for step in self.rounds())

    def record(self) -> dict[str, Any]:
        """Return the JSON record. A single turn is written in the paper's schema, and several go under `turns`."""
        values = self.model_dump(exclude_none=True)
        if len(self.turns) == 1 and self.turns[0].question:
            values |= values.pop("turns")[0]
        header = {"format_version": FORMAT_VERSION, "format": "chat"} if "format" in values else {"format_version": 1}
        return header | values


class ChatTrajectory(Trajectory):
    format_name = "chat"
    format: Literal["chat"] = "chat"
    tools: Annotated[list[Schema], BeforeValidator(read_schemas)] = Field(default_factory=list)
    turns: list[ChatTurn] = Field(min_length=1)  # type: ignore[assignment]

    @property
    def schemas(self) -> list[Schema]:
        return self.tools


def load_trajectory(dumped: dict[str, Any]) -> Trajectory:
    """Rebuild a trajectory from its `model_dump`."""
    return (ChatTrajectory if "format" in dumped else Trajectory).model_validate(dumped)


def is_trajectory(row: Row) -> bool:
    return "rounds" in row.values or "turns" in row.values


def parse_trajectory(row: Row) -> Trajectory:
    if not is_trajectory(row):
        raise InputError(
            f"{row.where}: not a trajectory, as it has no `rounds` or `turns`; see `hybridlink data convert`"
        )
    if (version := row.first("format_version")) is not None:
        check_format_version(version, FORMAT_VERSION, row.where)
    # In version 1, a `format` column is the user's own.
    is_chat = row.first("format") == "chat" and str(version).removesuffix(".0") != "1"
    if not (turns := row.nested("turns")):
        only = {"question": row.require("question", "question", *QUESTION_COLUMNS), "rounds": row.nested("rounds")}
        turns = [validate(ChatTurn if is_chat else Turn, only, row.where)]
    if is_chat and not isinstance(row.nested("tools") or [], list):
        raise InputError(f"{row.where}: `tools` should be a list of schemas")
    values = {"system": row.first("system"), "tools": row.nested("tools") or [], "turns": turns}
    trajectory = validate(ChatTrajectory if is_chat else Trajectory, values, row.where)
    for turn in trajectory.turns:
        if not turn.question and turn is not trajectory.turns[0]:
            raise InputError(f"{row.where}: only the first turn goes without a `question`")
        for number, step in enumerate(turn.rounds, 1):
            if fault := step.fault(last=number == len(turn.rounds), last_turn=turn is trajectory.turns[-1]):
                raise InputError(f"{row.where}, round {number}: {fault}")
    if all(step.weight == 0 for step in trajectory.rounds()):
        raise InputError(f"{row.where}: every round has weight 0, so there is nothing to train on")
    return trajectory


def _span_fault(text: str) -> str | None:
    thinking = latent = False
    for anchor in _ANCHOR.findall(text):
        if latent != (anchor == END_LATENT):
            return f"{anchor} inside a latent span" if latent else f"{END_LATENT} without {LATENT}"
        if anchor == LATENT and not thinking:
            return f"{LATENT} outside a think block"
        latent = anchor == LATENT
        thinking = anchor != markup.END_THINK
    return f"{LATENT} is never closed" if latent else None


def gold_episode(trajectory: Trajectory, renderer: Renderer, system: str | None, text_only: bool) -> Episode:
    """Return the episode that generating this trajectory would give. `text_only` spells the spans out as plain text."""
    form = format_of(renderer, trajectory.format_name)
    segments: list[Segment] = []
    end_token = renderer.tokenizer.convert_ids_to_tokens(renderer.end_of_turn)  # Some data sets write this token out.
    for turn in trajectory.turns:
        segments.append(
            renderer.follow_up(turn.question, renderer.end_of_turn)
            if segments
            else form.first_prompt(turn.question or None, system, trajectory.schemas)
        )
        for step in turn.rounds:
            text = step.text(isinstance(segments[-1], Prompt | Observation) and segments[-1].opens_think)
            text = text if step.call else text.removesuffix(end_token)
            if text_only or step.weight == 0:
                text = text.replace(LATENT, "").replace(END_LATENT, "")
            ids, results = step.ending(form)
            written = [*_assistant_segments(text, renderer, ids), *results]
            segments += map(_as_context, written) if step.weight == 0 else written
    return Episode(segments, "eos")


def _as_context(segment: Segment) -> Segment:
    """Give the model's own text the one kind of segment that stays within a turn and takes no loss."""
    return Observation(segment.ids, segment.text, tool="") if isinstance(segment, Text) else segment


def _assistant_segments(text: str, renderer: Renderer, ending: list[int]) -> Iterator[Text | Thought]:
    """Cut an assistant's text into text segments and the thoughts between them. `ending` closes the last one."""
    ids: list[int] = []
    for piece, piece_ids in renderer.reply_pieces(text):
        if piece == END_LATENT:
            yield Thought(ids=ids)
            ids = []
            continue
        ids += piece_ids
        if piece == LATENT:
            yield renderer.text(ids)
            ids = []
    yield renderer.text(ids + ending)
