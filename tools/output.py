"""What is done to a tool's output before the model, a log or a run folder gets it."""

import os
import re

_SECRET_NAME = re.compile(r"(?:^|_)(?:API)?(?:KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_MIN_SECRET_CHARS = 16  # a shorter value is too likely to be ordinary text


def hide_secrets(text: str) -> str:
    """A service or an exception may quote the key that it was given."""
    for name in list(os.environ):
        if _SECRET_NAME.search(name) and len(value := os.environ.get(name, "").strip()) >= _MIN_SECRET_CHARS:
            text = text.replace(value, f"[{name}]")
    return text


def cut_middle(text: str, limit: int) -> str:
    """Both ends stay: an error report comes last."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[output cut]\n{text[-(limit - limit // 2) :]}"
