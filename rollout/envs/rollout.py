"""A whole episode in an environment: its reset, the turns of its conversation, and its reward."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from hybridlink.episode import Episode
from rollout.engine.sequence import Request, Sequence
from rollout.envs.environment import Environment
from rollout.envs.loop import AgentLoop, Coroutine

T = TypeVar("T")
_REPLIED = ("eos", "stop")  # a turn that was cut short has no reply to respond to


def run_episode(
    loop: AgentLoop,
    environment: Environment,
    first_request: Callable[[str], Request],
    max_replies: int = 30,
    on_turn: Callable[[Sequence], None] = lambda _: None,
) -> Coroutine[Episode]:
    """`first_request` gets the text of the environment's `reset`. All turns share one KV cache."""
    sequence: Sequence | None = None
    try:
        request = first_request((yield from _result(environment.reset())) or "")
        for reply in range(1, max_replies + 1):
            sequence = loop.submit(request, keep=True, after=sequence, environment=environment)
            on_turn(sequence)
            yield [sequence]
            episode = sequence.episode()
            if episode.end not in _REPLIED:
                break
            if (message := (yield from _result(environment.respond(episode.last_turn())))) is None:
                break
            if reply == max_replies:
                episode.end = "max_turns"
            request = next_turn(sequence, message, replace(request, seed=sequence.rng.getrandbits(62)))
        assert sequence is not None
        loop.drop(sequence)
        episode.reward = yield from _result(environment.reward(episode))
        return episode
    finally:
        if sequence:
            loop.drop(sequence)
        environment.close()


def next_turn(last: Sequence, message: str, like: Request) -> Request:
    """The request that goes on from a finished turn, with the settings of `like`."""
    return replace(like, history=(*last.segments,), prompt=last.renderer.follow_up(message, last.ids[-1]))


def _result(future: Future[T]) -> Coroutine[T]:
    yield [future]
    return future.result()
