"""These users talk to an agent. An environment makes one in `reset`, and passes its own `respond` on to it.

Environments import this beside their own `tools.py` or `rewards.py`, so it must import no package of those names.
"""

import functools
from collections.abc import Iterable
from typing import Any

from hybridlink.utils.endpoints import client_options

END = "###STOP###"
_ROLE = f"""You play a user who is talking to an agent. Write only the user's next message.
Reveal what you know only when it is needed, and invent nothing that your instructions do not give you.
When your goal is met, or cannot be met, write {END} and nothing else.

Your instructions:
"""


class ScriptedUser:
    """This user says its messages in order, whatever the agent replies, and then ends the conversation."""

    def __init__(self, messages: Iterable[str]) -> None:
        self._messages = iter([messages] if isinstance(messages, str) else list(messages))
        self.replies: list[str] = []  # A reward can read the agent's replies here.

    def respond(self, reply: str) -> str | None:
        self.replies.append(reply)
        return next(self._messages, None)


class SimulatedUser:
    """A model at an OpenAI-compatible `url` plays this user. `options`, such as `temperature`, go into each request.

    `opening` is what the user has said already. Without one, `start` has the model write it.
    """

    def __init__(
        self,
        instructions: str,
        *,
        url: str,
        model: str,
        opening: str | None = None,
        key_env: str = "USER_API_KEY",
        **options: Any,
    ) -> None:
        self._url, self._key_env, self._options = url, key_env, options | {"model": model}
        self.replies: list[str] = []  # A reward can read the agent's replies here.
        # The roles are swapped: the agent is that model's user. Many templates demand that a user speak first.
        self._messages = [{"role": "system", "content": _ROLE + instructions}]
        if opening is not None:
            self._messages += [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": opening}]

    def start(self) -> str:
        if (opening := self._answer("Hello.")) is None:
            raise ValueError("the simulated user ended the conversation before it began")
        return opening

    def respond(self, reply: str) -> str | None:
        self.replies.append(reply)
        return self._answer(reply or "(no reply)")

    def _answer(self, heard: str) -> str | None:
        self._messages.append({"role": "user", "content": heard})
        client = _client(self._url, self._key_env)
        completion = client.chat.completions.create(messages=self._messages, **self._options)
        if not (said := (completion.choices[0].message.content or "").rpartition("</think>")[2].strip()):
            raise ValueError(f"the simulated user at {self._url} said nothing")
        self._messages.append({"role": "assistant", "content": said})
        return None if END in said else said


@functools.cache
def _client(url: str, key_env: str) -> Any:
    """All the episodes of a process share one client and its connections."""
    from openai import OpenAI

    return OpenAI(**client_options(url, key_env))
