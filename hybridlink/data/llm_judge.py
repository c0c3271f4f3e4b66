"""A judge is a language model on any OpenAI-compatible endpoint, which is asked for verdicts."""

import functools
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat

from hybridlink.config.loader import Settings
from hybridlink.errors import InputError, RunStopped
from hybridlink.utils.console import log
from hybridlink.utils.endpoints import client_options, without_key


class JudgeSettings(Settings):
    url: str | None = Field(default=None, pattern=r"^https?://[^\s@?]+$")
    """The judge's OpenAI-compatible endpoint, up to `/chat/completions`."""
    model: str | None = None
    """The judge's name at that endpoint."""
    key_env: str = "JUDGE_API_KEY"
    """The environment variable that holds the key, if the endpoint wants one."""
    timeout: PositiveFloat = 60.0
    """The seconds that one verdict may take."""
    retries: NonNegativeInt = 3
    """The number of further tries after a time-out, a rate limit or a server error."""


class JudgeFailed(RunStopped):
    """The judge gave no usable reply, even after the retries."""


class Judge:
    """A judge may be called from several threads."""

    def __init__(self, settings: JudgeSettings) -> None:
        from openai import OpenAI

        if not (settings.url and settings.model):
            raise InputError("a judge needs both --judge.url and --judge.model")
        self.url, self.model = settings.url, settings.model
        self._takes_temperature = True
        self._without_key = functools.partial(without_key, key_env=settings.key_env)
        options = client_options(self.url, settings.key_env)
        self._client = OpenAI(**options, timeout=settings.timeout, max_retries=settings.retries)

    def __call__(self, prompt: str) -> str:
        """Return the judge's reply without its thinking."""
        from openai import OpenAIError

        try:
            completion = self._complete(prompt)
            return self._without_key(completion.choices[0].message.content or "").rpartition("</think>")[2].strip()
        except OpenAIError as error:
            reason = " ".join(self._without_key(str(error)).split())[:300]
        except (AttributeError, IndexError, TypeError, ValueError):
            reason = "its reply is not a chat completion"
        raise JudgeFailed(f"the judge at {self.url} failed: {reason}")

    def _complete(self, prompt: str) -> Any:
        """Ask at temperature 0, unless the model refuses that, as OpenAI's reasoning models do."""
        from openai import BadRequestError

        messages: Any = [{"role": "user", "content": prompt}]
        if self._takes_temperature:
            try:
                return self._client.chat.completions.create(model=self.model, messages=messages, temperature=0)
            except BadRequestError as error:
                # A proxy names the parameter only in the message.
                if "temperature" not in f"{error.param} {error}".lower():
                    raise
            if self._takes_temperature:
                self._takes_temperature = False
                log.warning("The judge %s refuses temperature 0, so its verdicts may vary between runs.", self.model)
        return self._client.chat.completions.create(model=self.model, messages=messages)
