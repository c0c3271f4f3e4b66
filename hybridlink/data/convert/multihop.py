"""Multi-hop questions with supporting facts become search trajectories.

A query is the question, or a supporting page's name as the question or an earlier result spells it. A model can
therefore write each one from what it has seen.
"""

import re
from collections.abc import Mapping

from hybridlink import markup
from hybridlink.data.conversion import Record, Unusable
from hybridlink.data.io.rows import Row, unpack
from hybridlink.data.problems import parse_problem
from hybridlink.data.trajectories import Round, Trajectory, Turn
from hybridlink.errors import InputError
from tools.base import Tool, ToolUnavailable

EVIDENCE = "evidence_retrieved"


def from_multihop(row: Row, index: int, search: Tool, keep_unsupported: bool) -> Record:
    problem = parse_problem(row, index)
    missing = _supporting_titles(row)
    if str(row.first("answerable")).lower() == "false":
        raise Unusable("marked as not answerable")
    seen, rounds = problem.question, []
    query: str | None = " ".join(problem.question.split())
    thought = "search for the whole question first"
    asked = set()
    while query:
        result = search(query := markup.escape_tags(query))
        if result.status != "ok":
            raise ToolUnavailable(f"{row.where}: the search failed: {result.text}")
        call = f"<think>Plan:<latent> {thought}</latent></think><search>{query}</search>"
        rounds.append(Round(assistant=call, tool_result=markup.wrap_result(result.text)))
        asked.add(query.lower())
        seen += f"\n{result.text}"
        missing = [title for title in missing if f": [{title}]".lower() not in result.text.lower()]
        names = (_mention(re.sub(r" \([^()]*\)$", "", title), seen) for title in missing)
        query = next((name for name in names if name and markup.escape_tags(name).lower() not in asked), None)
        thought = f"next look up {markup.escape_tags(query or '')}"
    answer = next((answer for answer in problem.answers if _mention(answer, seen)), None)
    fault = "a supporting page was not retrieved" if missing else None
    if not answer and problem.answers[0].lower() not in ("yes", "no"):
        fault = fault or "the results do not hold the answer"
    if fault and not keep_unsupported:
        raise Unusable(f"{fault} (--keep-unsupported keeps these)")
    rounds.append(Round(assistant=f"<answer>\\boxed{{{markup.escape_tags(answer or problem.answers[0])}}}</answer>"))
    trajectory = Trajectory(turns=[Turn(question=problem.question, rounds=rounds)])
    return {"id": problem.id, **trajectory.record(), "answer": problem.record()["answer"], EVIDENCE: not fault}


def _mention(name: str, text: str) -> str | None:
    """Find `name` in `text` in any case, and return it as the text spells it."""
    found = re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.IGNORECASE)
    return found[0] if found else None


def _supporting_titles(row: Row) -> list[str]:
    """Read the titles from HotpotQA's `supporting_facts`, in either layout, or from MuSiQue's marked `paragraphs`."""
    facts = unpack(row.require("supporting facts", "supporting_facts", "paragraphs"))
    try:
        if isinstance(facts, Mapping):
            titles = facts["title"]
        elif isinstance(facts[0], Mapping):
            titles = [fact["title"] for fact in facts if fact.get("is_supporting", True)]
        else:
            titles = [fact[0] if isinstance(fact, list) else fact for fact in facts]
    except (KeyError, IndexError, TypeError, AttributeError):
        titles = None
    if isinstance(facts, str) or not isinstance(titles, list):
        raise InputError(f"{row.where}: the supporting facts should be a list that gives each one's title")
    if not titles:
        raise Unusable("no supporting page")
    return list(dict.fromkeys(" ".join(str(title).split()) for title in titles))
