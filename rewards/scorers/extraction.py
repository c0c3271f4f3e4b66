"""Finding the answer in an output."""

import re

from hybridlink.markup import END_THINK, THINK, last_boxed

_NUMBER = re.compile(
    r"\\[dt]?frac\{\d+\}\{\d+\}|(?<![\w.])-?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+|[eE][-+]?\d+)?"
)
_STATED = re.compile(
    r"(?i:\b(?:answer|(?:correct|right|best) (?:option|choice))\b[*\s]*(?:is\b|:)[*:\s]*)|^#### ", re.MULTILINE
)
_FENCED = re.compile(r"(?:^( +))?```([^`\n]*)\n(.*?)```", re.DOTALL | re.MULTILINE)
_OPTION = r"(?i:(?:option|choice)\s+)?"
_LEADING_LETTER = re.compile(
    rf"{_OPTION}(?:\(([A-Ja-j])\)|([A-Ja-j])(?=\s*$|[.):,;](?!\w))"
    r"|([B-HJ])\b(?! is (?:wrong|incorrect|not))|(A)(?= (?:because|since|as|is (?:correct|right|the))\b))"
)


def answer_block(text: str) -> str | None:
    before, closed, _ = text.rpartition("</answer>")
    _, opened, block = before.rpartition("<answer>")
    return block if opened and closed else None


def strict_prediction(output: str) -> str | None:
    """The paper's rule, used for rewards: the last box of the answer block, or of the whole output if it has none."""
    block = answer_block(output)
    return last_boxed(output if block is None else block)


def reply_of(output: str) -> str:
    """The answer block, or else all that is neither thinking, a tool call nor a tool's result."""
    reply = output.rpartition(END_THINK)[2].partition(THINK)[0]
    for tag in ("result", "python", "search", "tool"):
        first, *rest = reply.split(f"<{tag}>")
        reply = " ".join([first, *(part.partition(f"</{tag}>")[2] for part in rest)])
    block = answer_block(reply)
    return (reply if block is None else block).strip()


def prediction(output: str, kind: str) -> str | None:
    """The answer that a reader would take from the reply."""
    reply = reply_of(output)
    if kind == "code":
        return _program(reply)
    if "\\boxed" in reply:
        boxed = last_boxed(reply)
        return choice_letter(boxed) if boxed and kind == "choice" else boxed
    stated = [reply[match.end() :][:1000].partition("\n")[0] for match in _STATED.finditer(reply)]
    if kind == "choice":
        letters = (choice_letter(text) for text in [*reversed(stated), reply, reply.rpartition("\n")[2]])
        return next(filter(None, letters), None)
    if kind == "math":
        return _math_answer(reply, stated[-1] if stated else "")
    return (stated[-1] if stated else reply).strip() or None


def choice_letter(text: str) -> str | None:
    """The option that `text` opens with. An article or a pronoun is not one, and neither is `A or B`."""
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\b|[*${}\[\]\"']", "", text).strip()
    match = _LEADING_LETTER.match(text)
    if not match or re.match(r"\s*(?:,|/|or|and)\s*\(?[A-J]\)?\s*(?:$|[.,]|or\b|and\b)", text[match.end() :]):
        return None
    return next(filter(None, match.groups())).upper()


def _program(reply: str) -> str | None:
    """The last block that defines a function: those after it tend to show its use."""
    if "```" not in reply:
        return reply if re.search(r"^def \w+\(", reply, re.MULTILINE) else None
    blocks = [
        re.sub(f"(?m)^{indent}", "", code)  # a block in a list item is indented as a whole
        for indent, language, code in _FENCED.findall(reply)
        if language.strip().lower() in ("", "py", "python", "python3") and code.strip()
    ]
    functions = [block for block in blocks if re.search(r"^def ", block, re.MULTILINE)]
    return (functions or blocks)[-1] if blocks else None


def _math_answer(reply: str, stated: str) -> str | None:
    claim = re.split(r"\.\s", stated or reply)[0].strip().rstrip(".*")
    formula = re.fullmatch(r"\$+([^$]+)\$+|\\\((.+)\\\)", claim)
    has_words = re.search(r"(?<![\\A-Za-z])[A-Za-z]{2,}", claim)
    if claim and (stated or claim == reply.rstrip(".*")) and (formula or not has_words) and "\n" not in claim:
        return (formula[1] or formula[2]) if formula else claim
    # "The answer is 5, as 2 + 3 shows" names it first; "The answer is 2 + 3 = 5" and running text name it last.
    numbers = _NUMBER.findall(stated.rpartition("=")[2])[:1] or _NUMBER.findall(reply)
    return numbers[-1] if numbers else None
