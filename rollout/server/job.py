"""What passes between the HTTP side and the thread that owns the engine."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from hybridlink.episode import Episode
from rollout.server.protocol import Chat, Message
from rollout.server.reply import Delta

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "tool_calls": "tool_calls"}


@dataclass(frozen=True)
class Done:
    message: Message
    turn: Episode  # what this request generated, with the results of the server's tools
    prompt_tokens: int
    cached_tokens: int  # of those, the ones that working memory still held
    reasoning_passes: int  # of the turn's forward passes, those of its think blocks

    @property
    def end_reason(self) -> str:
        return self.turn.end or "tool_calls"

    @property
    def finish_reason(self) -> str:
        return _FINISH_REASONS.get(self.end_reason, "length")


Event = Delta | Done | Exception  # a piece of the reply, or the job's end


@dataclass(eq=False)
class Job:
    """One choice of a chat."""

    chat: Chat
    emit: Callable[[Event], None]
    client: str = ""  # its Authorization header
    abandoned: bool = False  # set from any thread
    arrival: float = field(default_factory=time.monotonic)
