"""A reply may mark its reasoning with think tags, or with the markers of OpenThoughts, Stratos and others."""

import re

from hybridlink.data.conversion import Unusable
from hybridlink.markup import END_THINK, THINK

MARKERS = {
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "[THINK]": "[/THINK]",
}
_SOLUTION = re.compile(r"<\|(?:begin|end)_of_solution\|>")


def with_think_tags(reply: str) -> str:
    """Replace a marker that opens the reply with think tags. Elsewhere, a marker may be what the reply is about."""
    for opening, closing in MARKERS.items():
        if reply.lstrip().startswith(opening):
            reply = reply.replace(opening, THINK).replace(closing, END_THINK)
    return _SOLUTION.sub("", reply)


def split_thought(prose: str, before_call: bool) -> tuple[str, str]:
    """Split prose into the reasoning and the text after it. A think block may stay open across a call."""
    thought, closed, text = prose.rpartition(END_THINK)
    if THINK in text and before_call:
        thought, text = prose, ""
    elif THINK in text and not closed:
        raise Unusable("a think block is never closed")
    return re.sub(r"</?think>", "", thought).strip(), text.strip()
