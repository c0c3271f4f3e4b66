"""gpt-oss and Gemma 4 have reasoning channels in place of `<think>` tags.

Decoded text shows a channel as a think block, so that scorers and transcripts need to know only one notation.
"""

import re
from dataclasses import dataclass
from typing import Any

from hybridlink.markup import END_THINK, LATENT, THINK


@dataclass(frozen=True)
class Channel:
    opening: str
    closing: str
    next_message: str = ""  # This text follows `closing` when the assistant goes on.
    answer: str = ""  # This text comes before words for the user.
    unfinished: str = ""  # This pattern matches a header that has begun but is not complete yet.
    rewrites: tuple[tuple[str, str], ...] = ()  # These patterns remove or normalise the other headers.

    def is_unfinished(self, text: str) -> bool:
        return bool(re.search(rf"(?:{self.unfinished})\Z", text))

    def as_think_tags(self, text: str) -> str:
        """Rewrite the channel's marks. The result only grows as `text` does, so it can be streamed."""
        text = re.sub(rf"(?:{self.unfinished})\Z", "", text)
        text = re.sub(f"(?:{THINK})?{re.escape(self.opening)}", THINK, text)
        text = re.sub(f"(?:{END_THINK})?{re.escape(self.closing)}", END_THINK, text)
        for pattern, replacement in self.rewrites:
            text = re.sub(pattern, replacement, text)
        return text


_GEMMA = Channel("<|channel>thought\n", "<channel|>", unfinished=r"<\|channel>[a-z]{0,7}")
_HARMONY = Channel(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    next_message="<|start|>assistant",
    answer="<|channel|>final<|message|>",
    unfinished=r"<\|start\|>[a-z]{0,8}|<\|channel\|>[^<]{0,200}(?:<\|constrain\|>[^<]{0,20})?",
    rewrites=(
        (r"<\|start\|>assistant|<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>\w+)?<\|message\|>", ""),
        # The model may name a call's recipient after the channel. The template names it before.
        (
            r"(?:<\|channel\|>\w+)?( to=functions\.[^\s<]+)(?:<\|channel\|>\w+)? ?(?:<\|constrain\|>)?\w*<\|message\|>",
            r"\1<|channel|>commentary json<|message|>",
        ),
    ),
)


def channel_of(tokenizer: Any) -> Channel | None:
    """Find the tokenizer's reasoning channel. A checkpoint that was trained without one does not get it."""
    added = tokenizer.get_added_vocab()
    if not tokenizer.chat_template or (LATENT in added and not tokenizer.init_kwargs.get("hybridlink_channels")):
        return None
    for channel in (_GEMMA, _HARMONY):
        marks = re.findall("<[^<>]+>", channel.opening + channel.closing)
        if all(mark in added and mark in str(tokenizer.chat_template) for mark in marks):
            return channel
    return None
