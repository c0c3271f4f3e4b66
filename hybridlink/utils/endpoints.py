"""An OpenAI client for another host sends it the key that the user named, and nothing else from the environment."""

import os
from typing import Any

from hybridlink.errors import InputError


def client_options(url: str, key_env: str | None) -> dict[str, Any]:
    """Return arguments for `OpenAI` or `AsyncOpenAI`, which would otherwise send the `OPENAI_` variables to `url`."""
    from openai import omit

    key = _key(key_env)
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{key_env} holds characters that a key cannot have")
    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    unsent = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project", *custom], omit)
    headers = {name: value for name, value in unsent.items() if name.lower() != "authorization"}
    key = key or "none"
    return {"base_url": url, "api_key": key, "default_headers": headers | {"Authorization": f"Bearer {key}"}}


def without_key(text: str, key_env: str | None) -> str:
    """Remove the key from an endpoint's error, which may quote it."""
    return text.replace(key, "***") if (key := _key(key_env)) else text


def _key(key_env: str | None) -> str:
    return os.environ.get(key_env, "").strip() if key_env else ""
