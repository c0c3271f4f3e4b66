"""Trajectories, the SFT data: reading them, and turning them into gold episodes."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from hybridlink import markup
from hybridlink.config.loader import validate
from hybridlink.data.io.rows import QUESTION_COLUMNS, Row
from hybridlink.episode import Episode, Segment, Text, Thought
from hybridlink.errors import InputError, check_format_version
from hybridlink.markup import END_LATENT, END_RESULT, LATENT, RESULT, THINK
from hybridlink.model.renderer import Renderer

FORMAT_VERSION = 1
_ANCHOR = re.compile(f"({'|'.join(markup.ANCHORS)})")
_UNSPOKEN = re.compile(f"{LATENT}.*?{END_LATENT}|{THINK}|{markup.END_THINK}", re.DOTALL)
_CALL_END = re.compile(rf"</({'|'.join(markup.CALL_TAGS)})>")


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)


class Round(_Record):
    assistant: str
    tool_result: str | None = None

    @property
    def call(self) -> markup.Call | None:
        end = _CALL_END.search(self.assistant)
        return markup.parse_call(self.assistant, end[1]) if end else None

    @property
    def before_call(self) -> str:
        """All of `assistant`, if it has no call."""
        return self.assistant.rpartition(f"<{markup.call_tag(self.call.tool)}>")[0] if self.call else self.assistant

    @property
    def output(self) -> str:
        """The result without its tags."""
        return (self.tool_result or "").strip().removeprefix(RESULT).removesuffix(END_RESULT)


class Turn(_Record):
    question: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    rounds: list[Round] = Field(min_length=1)


class Trajectory(_Record):
    system: str | None = None
    turns: list[Turn] = Field(min_length=1)

    def rounds(self) -> Iterator[Round]:
        return (step for turn in self.turns for step in turn.rounds)

    @property
    def has_empty_span(self) -> bool:
        return any(re.search(rf"{LATENT}\s*{END_LATENT}", step.assistant) for step in self.rounds())

    def record(self) -> dict[str, Any]:
        """One turn is written in the upstream schema, several under `turns`."""
        values = self.model_dump(exclude_none=True)
        if len(self.turns) == 1:
            values |= values.pop("turns")[0]
        return {"format_version": FORMAT_VERSION, **values}


def is_trajectory(row: Row) -> bool:
    return "rounds" in row.values or "turns" in row.values


def parse_trajectory(row: Row) -> Trajectory:
    if not is_trajectory(row):
        raise InputError(
            f"{row.where}: not a trajectory, as it has no `rounds` or `turns`; see `hybridlink data convert`"
        )
    if (version := row.first("format_version")) is not None:
        check_format_version(version, FORMAT_VERSION, row.where)
    if not (turns := row.nested("turns")):
        only = {"question": row.require("question", "question", *QUESTION_COLUMNS), "rounds": row.nested("rounds")}
        turns = [validate(Turn, only, row.where)]
    trajectory = validate(Trajectory, {"system": row.first("system"), "turns": turns}, row.where)
    for turn in trajectory.turns:
        for number, step in enumerate(turn.rounds, 1):
            if fault := _fault(step, last=number == len(turn.rounds)):
                raise InputError(f"{row.where}, round {number}: {fault}")
    return trajectory


def _fault(step: Round, last: bool) -> str | None:
    """Why the engine could never generate this round."""
    thinking = latent = False
    for anchor in _ANCHOR.findall(step.assistant):
        if latent != (anchor == END_LATENT):
            return f"{anchor} inside a latent span" if latent else f"{END_LATENT} without {LATENT}"
        if anchor == LATENT and not thinking:
            return f"{LATENT} outside a think block"
        latent = anchor == LATENT
        thinking = anchor != markup.END_THINK
    if latent:
        return f"{LATENT} is never closed"
    end = _CALL_END.search(step.assistant)
    if end and step.assistant[end.end() :].strip():
        return f"text follows {end[0]}; a tool call must end its round"
    if step.call != Round(assistant=_UNSPOKEN.sub("", step.assistant)).call:
        return "a tool call cannot hold a think tag or a latent span"
    if step.call and step.call.problem:
        return step.call.problem
    if bool(end) != (step.tool_result is not None and not last):
        return (
            "a tool call needs a `tool_result` and a round after it" if end else "a `tool_result` without a tool call"
        )
    if not end and (not last or step.tool_result):
        return "only the last round goes without a tool call, and it has no `tool_result`"
    return None


def gold_episode(trajectory: Trajectory, renderer: Renderer, system: str | None, text_only: bool) -> Episode:
    """The episode that generating this trajectory would give. `text_only` spells the spans out as plain text."""
    segments: list[Segment] = []
    end_token = renderer.tokenizer.convert_ids_to_tokens(renderer.end_of_turn)  # which some data sets write out
    for turn in trajectory.turns:
        prompt = (
            renderer.follow_up(turn.question, renderer.end_of_turn)
            if segments
            else renderer.prompt(turn.question, system)
        )
        segments.append(prompt)
        for number, step in enumerate(turn.rounds):
            text = step.assistant.rstrip() if step.call else step.assistant.removesuffix(end_token)
            if number == 0 and prompt.opens_think:
                text = re.sub(rf"^{THINK}\n?", "", text)
            if text_only:
                text = text.replace(LATENT, "").replace(END_LATENT, "")
            segments += _assistant_segments(text, renderer, [] if step.call else [renderer.end_of_turn])
            if step.call:
                segments.append(renderer.observation(step.output, step.call.tool))
    return Episode(segments, "eos")


def _assistant_segments(text: str, renderer: Renderer, ending: list[int]) -> Iterator[Text | Thought]:
    """Anchors and the pieces between them are tokenised one by one. Any other control token is spelt as text."""
    ids: list[int] = []
    for piece in _ANCHOR.split(text):
        if piece == END_LATENT:
            yield Thought(gold_ids=ids)
            ids = []
            continue
        ids += (
            [renderer.anchors[markup.ANCHORS.index(piece)]] if piece in markup.ANCHORS else renderer.encode_data(piece)
        )
        if piece == LATENT:
            yield renderer.text(ids)
            ids = []
    yield renderer.text(ids + ending)
