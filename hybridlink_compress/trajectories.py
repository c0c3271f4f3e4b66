"""A sampled episode becomes a chat trajectory that holds its replies word for word, with their reasoning in spans."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from hybridlink.data.io.rows import make_row
from hybridlink.data.trajectories import FORMAT_VERSION, parse_trajectory
from hybridlink.episode import Episode, Observation, Prompt, Segment
from hybridlink.errors import InputError
from hybridlink.markup import END_LATENT, END_THINK, LATENT, THINK, unwrap_result
from hybridlink.model.messages import Message, calls_of
from hybridlink.model.renderer import Renderer
from hybridlink.utils.results import Record
from hybridlink_compress.sampling import flaw_of
from rewards.scorers.extraction import prediction

# This matches the space between two sentences or lines. The full stop of a list's number ends no sentence.
_GAP = re.compile(r"(?:(?<=[.!?])(?<!^\d\.)(?<!^\d\d\.)\s+|(?<=\S)[ \t]*\n\s*|(?<=[。！？])\s*)(?=\S)", re.MULTILINE)
_SPAN = re.compile(f"{LATENT}(.*?){END_LATENT}", re.DOTALL)


def training_sample(episode: Episode, renderer: Renderer, scorer: str, may_think: bool = True) -> Record:
    """Return the episode's `row` with its counts of `tokens` and of `reasoning` tokens, or else its `flaw`.

    A model whose thinking is turned off could never open a span, so its row gets none.
    """

    def mark(words: str, before_call: bool) -> str:
        return with_span(words, renderer, "qa" if before_call else scorer) if may_think else words

    if flaw := flaw_of(episode):
        return {"flaw": flaw}
    first = next(episode.of_type(Prompt))
    messages = list(first.messages)
    system = {"system": messages.pop(0)["content"]} if messages and messages[0]["role"] == "system" else {}
    turns = _given_turns(messages)
    for number, turn in enumerate(episode.turns()):
        if number:
            turns.append({"question": turn.segments[0].text, "rounds": []})
        turns[-1]["rounds"] += _own_rounds(turn, mark)
    row = {"format_version": FORMAT_VERSION, "format": "chat", **system, "tools": list(first.tools), "turns": turns}
    if any(anchor in segment.text for segment in episode.segments[1:] for anchor in (LATENT, END_LATENT)):
        return {"flaw": "malformed"}
    try:
        trajectory = parse_trajectory(make_row(row, "a sampled episode"))
    except InputError:
        return {"flaw": "malformed"}
    spans = [span for step in trajectory.rounds() if step.weight != 0 for span in _SPAN.findall(step.assistant)]
    return {
        "row": row,
        "tokens": episode.sampled_tokens,
        "reasoning": sum(len(renderer.encode(span)) for span in spans),
    }


def with_span(reply: str, renderer: Renderer, scorer: str) -> str:
    """Mark a reply's reasoning. That is its think block, or without one all but its last sentence or its answer."""
    if END_THINK in reply:
        thinking, _, rest = reply.partition(END_THINK)
        before, opening, thinking = thinking.partition(THINK) if THINK in thinking else ("", "", thinking)
        return f"{before}{opening}{LATENT}{thinking}{END_LATENT}{END_THINK}{rest}" if thinking.strip() else reply
    cut = _answer_start(reply, renderer, scorer)
    return f"{THINK}{LATENT}{reply[:cut]}{END_LATENT}{END_THINK}{reply[cut:]}" if cut else reply


def _answer_start(reply: str, renderer: Renderer, scorer: str) -> int:
    """Find the last sentence from which the rest of the reply still gives its answer. 0 means that there is none."""
    answer = prediction(reply, scorer)
    for gap in reversed(list(_GAP.finditer(reply))):
        rest = reply[gap.end() :]
        if rest.count("```") % 2 or not re.search(r"\w", rest):
            continue
        if answer in (None, reply.strip()) or prediction(rest, scorer) == answer:
            # Tokenizers differ in which side of a gap its spaces belong to.
            whole, places = renderer.encode(reply), range(gap.start(), gap.end() + 1)
            clean = (cut for cut in places if renderer.encode(reply[:cut]) + renderer.encode(reply[cut:]) == whole)
            return next(clean, gap.start())
    return 0


def _own_rounds(turn: Episode, mark: Callable[[str, bool], str]) -> Iterator[Record]:
    opens_think = next(turn.of_type(Prompt)).opens_think
    groups = [[*group] for _, group in itertools.groupby(turn.segments[1:], lambda part: isinstance(part, Observation))]
    for written, answered in itertools.zip_longest(groups[::2], groups[1::2], fillvalue=list[Segment]()):
        words = THINK * opens_think + "".join(segment.text for segment in written)
        results = list(Episode(answered).of_type(Observation))
        calls = [(result.call, result) for result in results if result.call]
        if not calls:
            yield {"assistant": _opened(mark(words, False), opens_think)}
            continue
        # Calls are stored as data. The template writes them again, with its own separator after any words.
        start = words.find(calls[0][0].opening, max(words.rfind(END_THINK), 0))
        words = words[:start]
        words = words.rstrip() if words.rpartition(END_THINK)[2].strip() else words
        entries = [
            {"name": call.tool, "arguments": call.arguments, "result": unwrap_result(result.text)}
            for call, result in calls
        ]
        yield {"assistant": _opened(mark(words, True), opens_think), "tool_calls": entries}
        opens_think = results[-1].opens_think


def _opened(words: str, opens_think: bool) -> str:
    """Where the template opens the think block, SFT takes `<think>` and a newline off the reply's start again."""
    return words.replace(THINK, f"{THINK}\n", 1) if opens_think else words


def _given_turns(messages: Sequence[Message]) -> list[Record]:
    """Turn a prompt's messages into turns. Earlier replies are not the model's own, so they take no loss."""
    turns: list[Record] = [{"question": "", "rounds": []}]
    results = (message["content"] for message in messages if message["role"] == "tool")
    for message in messages:
        if message["role"] == "assistant":
            calls = [
                {"name": call.tool, "arguments": call.arguments, "result": next(results)} for call in calls_of(message)
            ]
            turns[-1]["rounds"].append({"assistant": message["content"], "tool_calls": calls, "weight": 0})
        elif message["role"] != "tool":
            if turns[-1]["rounds"]:
                turns.append({"question": "", "rounds": []})
            turns[-1]["question"] = "\n\n".join(filter(None, [turns[-1]["question"], message["content"]]))
    return turns
