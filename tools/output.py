"""A tool's output is cleaned and shortened before the model, a log or a run folder gets it."""

import os
import re

_SECRET_NAME = re.compile(r"(?:^|_)(?:API)?(?:KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_MIN_SECRET_CHARS = 16  # A shorter value is too likely to be ordinary text.


def hide_secrets(text: str) -> str:
    """Replace the values of secret environment variables by their names. A service may quote the key that it got."""
    for name in list(os.environ):
        if _SECRET_NAME.search(name) and len(value := os.environ.get(name, "").strip()) >= _MIN_SECRET_CHARS:
            text = text.replace(value, f"[{name}]")
    return text


def cut_middle(text: str, limit: int) -> str:
    """Shorten text and keep both ends, because an error report comes last."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[output cut]\n{text[-(limit - limit // 2) :]}"
