"""These functions find the answer in a model's output."""

import re
from collections.abc import Callable

from hybridlink.markup import END_THINK, THINK
from rewards.scorers.boxes import BOX, final_boxes, find_boxes
from rewards.scorers.numbers import join_thousands

_NUMBER = (
    r"-?\\[dt]?frac\{\d+\}\{\d+\}"
    r"|(?<![\w.])-?\$?(?:\d+(?:,\d+)*|(?=\.\d))(?:\.\d+)?(?:/\d+|[eE][-+]?\d+)?"
)
# As in Pandoc, the dollar signs of two prices enclose no formula: the second is followed by a digit.
_FORMULA = (
    r"\$\$(?:[^$]{1,2000})\$\$|\\\[(?s:.{1,2000}?)\\\]|\\\(.{1,2000}?\\\)"
    r"|(?<![\\\d])\$(?![\d,.]+ [A-Za-z]{2})(?:\\.|[^$\n\\]){1,2000}\$(?!\d)"
)
_VALUE = re.compile(f"(?P<formula>{_FORMULA})|{_NUMBER}")
_ADVERBS = (
    r"(?:,?\s*\b(?:clearly|obviously|definitely|certainly|surely|evidently|simply|actually|really|probably"
    r"|(?:most )?likely|therefore|thus|hence|then|indeed|of course|in fact)\b,?)*"
)
_STATED = re.compile(
    r"(?i:\b(?:answer|(?:correct|right|best) (?:option|choice))\b(?: here| to (?:this|the) (?:question|problem))?)"
    rf"{_ADVERBS}[*\s]*(?i:is\b|:|(?:must|should|would|will|has to|seems to|appears to) be\b){_ADVERBS}[*:\s]*|^#### ",
    re.MULTILINE,
)
_FINAL = re.compile(rf"(?i:final answer is)[*:\s]*(?={_FORMULA}|-?\$?\d)")
_CHOSEN = re.compile(
    r"\bI(?:'d|'ll| would| will)? (?:choose|pick|select|go with)\s+"
    rf"|(?<![\w(])(?<!or )(?<!and )"
    rf"(?=\(?[A-J]\)?\** is{_ADVERBS} (?:correct|right|the (?:correct|right|best|answer))\b)"
)
_FENCED = re.compile(r"(?:^( +))?```([^`\n]*)\n(.*?)```", re.DOTALL | re.MULTILINE)
_OPTION = r"(?i:(?:option|choice)\s+)?"
_LEADING_LETTER = re.compile(
    rf"{_OPTION}(?:\(([A-Ja-j])\)|([A-Ja-j])(?=\s*$|[.):,;](?!\w))"
    r"|([B-HJ])\b(?! is (?:wrong|incorrect|not))"
    rf"|(A)(?= (?:because|since|as|is{_ADVERBS} (?:correct|right|the))\b))"
)
_SECOND_LETTER = re.compile(
    rf"\s*(?:,?\s*(?:or|and)|,|/)(?: maybe| perhaps| possibly)?{_ADVERBS}"
    rf"\s*{_OPTION}\(?[A-J]\)?\s*(?:$|[.,]|or\b|and\b)"
)


def answer_block(text: str) -> str | None:
    before, closed, _ = text.rpartition("</answer>")
    _, opened, block = before.rpartition("<answer>")
    return block if opened and closed else None


def strict_prediction(output: str) -> str | None:
    """Rewards use the paper's rule: the answer is the last box in the answer block, or in an output without one."""
    block = answer_block(output)
    return ", ".join(final_boxes(output if block is None else block)) or None


def reply_of(output: str) -> str:
    """Return the answer block, or else all the text outside thinking, tool calls and their results."""
    reply = output.rpartition(END_THINK)[2].partition(THINK)[0]
    for tag in ("result", "python", "search", "tool"):
        first, *rest = reply.split(f"<{tag}>")
        reply = " ".join([first, *(part.partition(f"</{tag}>")[2] for part in rest)])
    block = answer_block(reply)
    return (reply if block is None else block).strip()


def prediction(output: str, kind: str) -> str | None:
    """Return the answer that a reader would take from the reply."""
    return _EXTRACTORS.get(kind, _text_answer)(reply_of(output))


def choice_letter(text: str) -> str | None:
    """Return the option's letter that opens `text`. An article, a pronoun or `A or B` is no option."""
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\b|[*${}\[\]\"']", "", text).strip()
    match = _LEADING_LETTER.match(text)
    if not match or _SECOND_LETTER.match(text, match.end()):
        return None
    return next(filter(None, match.groups())).upper()


def _program(reply: str) -> str | None:
    """Return the last code block that defines a function, since later blocks tend to show its use."""
    if "```" not in reply:
        return reply if re.search(r"^def \w+\(", reply, re.MULTILINE) else None
    blocks = [
        re.sub(f"(?m)^{indent}", "", code)  # A block in a list item is indented as a whole.
        for indent, language, code in _FENCED.findall(reply)
        if language.strip().lower() in ("", "py", "python", "python3") and code.strip()
    ]
    functions = [block for block in blocks if re.search(r"^def ", block, re.MULTILINE)]
    return (functions or blocks)[-1] if blocks else None


def _statements(reply: str, opening: re.Pattern[str] = _STATED) -> list[str]:
    """Return the rest of the line after each phrase such as "the answer is"."""
    return [reply[match.end() : match.end() + 1000].partition("\n")[0] for match in opening.finditer(reply)]


def _text_answer(reply: str) -> str | None:
    if BOX.search(reply):
        return ", ".join(final_boxes(reply)) or None
    return [reply, *_statements(reply)][-1].strip() or None


def _choice_answer(reply: str) -> str | None:
    """Find the chosen letter. A box without a letter is a step on the way, such as the value of an option."""
    boxes = final_boxes(reply)
    if boxed := set(filter(None, map(choice_letter, boxes))):
        return boxed.pop() if len(boxed) == 1 else None
    if not boxes and BOX.search(reply):
        return None
    places = [*reversed(_statements(reply)), *reversed(_statements(reply, _CHOSEN)), reply, reply.rpartition("\n")[2]]
    return next(filter(None, map(choice_letter, places)), None)


def _math_answer(reply: str) -> str | None:
    if boxes := find_boxes(reply):
        correction = _FINAL.search(reply, boxes[-1].end)
        if not correction:
            return ", ".join(final_boxes(reply)) or None
        reply = reply[correction.start() :]
    reply = join_thousands(reply)
    return stated_math(reply) or _bare(reply) or next(reversed(_values(reply)), None)


def stated_math(text: str) -> str | None:
    """Return the value that the last "the answer is" names."""
    if not (statements := _statements(text)):
        return None
    if bare := _bare(re.split(r"\.\s", statements[-1])[0]):
        return bare
    # "The answer is 5, as 2 + 3 shows" names it first, and "The answer is 2 + 3 = 5 apples" after the equals sign.
    claim = re.split(r"\b(?:since|because|as)\b|\.\s", statements[-1])[0]
    claim = re.sub(r"^[A-Za-z][^,]*? is ", "", claim)  # This finds the 6 in "Answer: the area of $ABC$ is 6".
    if not any(match["formula"] for match in _VALUE.finditer(claim)):
        claim = claim.rpartition("=")[2]
    return next(iter(_values(claim)), None)


def _bare(text: str) -> str | None:
    """Return `text` if it is one line of mathematics and nothing else."""
    text = text.strip().rstrip(".*")
    has_prose = re.search(r"(?<![\\A-Za-z])[A-Za-z]{2,}|\n|[^\W\d_A-Za-z]{2}", text)
    return None if has_prose or re.search(_FORMULA, text) else text or None


def _values(text: str) -> list[str]:
    """List the formulas and numbers in prose. Those that "and" or "or" joins count as one value, a list."""
    values: list[list[str]] = []
    previous = None
    for match in _VALUE.finditer(text):
        value = re.sub(r"^(?:\$+|\\[(\[])|(?:\$+|\\[)\]])$", "", match[0]) if match["formula"] else match[0]
        gap = text[previous.end() : match.start()].strip() if previous else ""
        both_formulas = previous and previous["formula"] and match["formula"]
        if re.fullmatch(r",? ?or(?: maybe| perhaps)?", gap) or (both_formulas and gap in (",", "and", ", and")):
            values[-1].append(value.strip())
        else:
            values.append([value.strip()])
        previous = match
    lists = [", ".join(filter(None, parts)) for parts in values]
    # A lone variable, as in "5 for every $n$", is the answer only if there is nothing else.
    return [value for value in lists if not re.fullmatch("[A-Za-z]?", value)] or list(filter(None, lists))


_EXTRACTORS: dict[str, Callable[[str], str | None]] = {
    "code": _program,
    "choice": _choice_answer,
    "math": _math_answer,
}
