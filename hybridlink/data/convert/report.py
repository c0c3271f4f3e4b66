"""The report says what a conversion made, what it dropped, and what it may have misread."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from hybridlink import markup
from hybridlink.data.conversion import Record
from hybridlink.data.convert.inline import MARKERS
from hybridlink.data.convert.layouts import Dropped
from hybridlink.data.convert.multihop import EVIDENCE
from hybridlink.data.io.rows import Row
from hybridlink.data.trajectories import Trajectory, parse_trajectory
from hybridlink.errors import InputError
from hybridlink.utils.console import log

_FOREIGN_TAG = "|".join(
    [
        r"</?(?:tool_calls?|tool_response|information|interpreter|observation|functioncall|function_calls)>",
        r"<\|(?:\w+_of_solution|im_start|channel|python_tag|start_header_id)\|>|<function=|\[TOOL_CALLS\]",
        *map(re.escape, [*MARKERS, *MARKERS.values()]),
    ]
)
_MALFORMED = "malformed"
_IN_PROMPT = re.compile(_FOREIGN_TAG)
_IN_REPLY = re.compile(rf"{_FOREIGN_TAG}|&lt;/?(?:think|result|{'|'.join(markup.CALL_TAGS)})>")


def reported(results: Iterable[Record | Dropped], file: str, max_unusable: float) -> Iterator[Record]:
    """Yield the converted records, and log the report after the last one."""
    made: Counter[str] = Counter()
    dropped: Counter[str] = Counter()
    tagged: Counter[str] = Counter()
    first: dict[str, str] = {}  # This holds the first occurrence of each reason or place.
    for result in results:
        if not isinstance(result, dict):
            reason, where, malformed = Dropped(*result)  # The journal returns a tuple as a list.
            dropped[kind := _MALFORMED if malformed else reason] += 1
            first.setdefault(kind, (reason if malformed else where).removeprefix(f"{file}, "))
            continue
        trajectory = parse_trajectory(Row(result, f"{file}, the trajectory with id {result['id']}"))
        made.update(_counts(trajectory), unsupported=result.get(EVIDENCE) is False)
        for place, tag in _tags_left(trajectory).items():
            tagged[place] += 1
            first.setdefault(place, f"{tag} in the one with id {result['id']}")
        yield result
    total, broken = made["rows"] + dropped.total(), dropped.pop(_MALFORMED, 0)
    if broken and broken / total > max_unusable:
        raise InputError(
            f"{file}, {first[_MALFORMED]} ({broken} of {total} rows are malformed, "
            f"and --max-unusable allows a share of {max_unusable:g})"
        )
    report = f"{made['rows']} of {total} rows converted"
    report += f", {made['unsupported']} of them without their evidence" if made["unsupported"] else ""
    report += "".join(f"; {count} dropped, first at {first[why]}: {why}" for why, count in dropped.most_common())
    report += f"; {broken} dropped as malformed, first at {first[_MALFORMED]}" if broken else ""
    if not made["rows"]:
        raise InputError(f"{file}: no rows left to train on: {report}")
    for place, count in tagged.items():
        log.warning(
            "Tags of a known layout are left in the %s of %s, such as %s.", place, _some(count, "row"), first[place]
        )
    if not made["spans"]:
        log.warning("No row has reasoning to make a latent span of, so SFT needs other data too, or text_only.")
    log.info("%s. Made %s, %s and %s.", report, *(_some(made[f"{noun}s"], noun) for noun in ("span", "call", "turn")))


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def _counts(trajectory: Trajectory) -> dict[str, int]:
    spans = sum(step.assistant.count(markup.LATENT) for step in trajectory.rounds())
    calls = sum(len(step.calls) for step in trajectory.rounds())
    return {"rows": 1, "spans": spans, "calls": calls, "turns": len(trajectory.turns)}


def _tags_left(trajectory: Trajectory) -> dict[str, str]:
    """Find the first foreign tag in the prompts and in the replies. Arguments and results may hold any tag."""
    prompts = "\n".join([trajectory.system or "", *(turn.question for turn in trajectory.turns)])
    replies = "\n".join(step.before_call for step in trajectory.rounds())
    found = {"prompts": _IN_PROMPT.search(prompts), "replies": _IN_REPLY.search(replies)}
    return {place: tag[0].replace("&lt;", "<") for place, tag in found.items() if tag}
