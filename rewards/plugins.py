"""A reward function in the user's file gets the values that it names, in our convention, TRL's or verl's."""

import functools
import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

from hybridlink.data.problems import Problem
from hybridlink.episode import Episode, Prompt, Text
from hybridlink.errors import InputError, suggest
from hybridlink.model.messages import to_messages
from tools.environments.base import as_reward
from tools.plugins.hosted import HostedFunction

_TRL = {"prompts", "completions", "completion_ids", "environments"}
_TRL_TRAINER = ("trainer_state", "log_metric", "log_extra")
_VERL = {"solution_str", "ground_truth", "data_source", "extra_info"}


@dataclass(frozen=True)
class Attempt:
    """A reward function may ask for any of these fields, or any column of `row`, by naming a parameter after it."""

    id: str
    question: str
    answers: tuple[str, ...]
    output: str  # These are the model's own words, with tool results emptied.
    prediction: str | None
    score: float
    well_formed: bool
    end_reason: str | None
    results: list[dict[str, str]]  # Each call has its `tool`, `status` and `text`.
    text_tokens: int
    latent_steps: int
    forward_passes: int
    kv_positions: int
    messages: list[dict[str, Any]]  # This is the whole transcript, in the form of OpenAI's API.
    row: dict[str, Any]


@dataclass(frozen=True)
class Result:
    """A function gave this reward for one episode. Only a TRL function logs metrics and columns."""

    reward: float
    metrics: Sequence[tuple[str, float]] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)


class _Instance(Protocol):
    """This is the part of `HostedEnvironment` that runs a function in the process of an environment's instance."""

    async def run_reward(self, reference: str, arguments: dict[str, Any], read: Callable[[str], Result]) -> Result: ...


def check_functions(
    functions: Iterable[HostedFunction], columns: Collection[str] = (), has_instances: bool = False
) -> None:
    """Refuse a function that needs a value which it would not get. Of the environments, only classes have instances."""
    seen = set()
    for function in functions:
        if function.name in seen:
            raise InputError(f"reward.functions: two functions are called {function.name!r}")
        seen.add(function.name)
        if takes_environments(function, columns) and not has_instances:
            raise InputError(
                f"{function.file}: the reward {function.name} asks for 'environments', which needs an `environment` "
                "that is a Python class"
            )
        ours = {own.name for own in fields(Attempt)} | (_VERL if _is_verl(function, columns) else set())
        known = sorted({*({*_TRL, *_TRL_TRAINER} if is_trl(function, columns) else ours), *columns})
        for name in function.schema.get("required", ()):
            if name not in known:
                raise InputError(
                    f"{function.file}: the reward {function.name} asks for {name!r}; {suggest(name, known)}"
                )


def is_trl(function: HostedFunction, columns: Collection[str]) -> bool:
    return any(name in _TRL and name not in columns for name in function.schema["properties"])


def takes_environments(function: HostedFunction, columns: Collection[str]) -> bool:
    return "environments" in function.schema["properties"] and "environments" not in columns


def environment_functions(functions: Iterable[HostedFunction], columns: Collection[str]) -> tuple[str, ...]:
    """Name, as FILE.py:NAME, the functions that must run beside the environment's instance."""
    return tuple(f"{function.file}:{function.name}" for function in functions if takes_environments(function, columns))


async def run_beside_instance(
    references: Iterable[str], problem: Problem, env: _Instance, episode: Episode, max_steps: int = 1
) -> None:
    """Run the `environment_functions` at an episode's end, and keep their results in it for `evaluate_trl`."""
    for reference in references:
        name = reference.rpartition(":")[2]
        arguments, read = trl_arguments(episode, problem, max_steps), functools.partial(trl_result, name)
        episode.function_rewards[name] = await env.run_reward(reference, arguments, read)


def evaluate(function: HostedFunction, attempt: Attempt) -> Result:
    """Call a function in our convention or verl's. A column that the row lacks is None, unless it has a default."""
    values = dict.fromkeys(function.schema.get("required", ())) | attempt.row | vars(attempt)
    if not _is_verl(function, attempt.row):
        return Result(_number(function.name, _call(function, values)))
    reward_model = attempt.row.get("reward_model")
    truth = reward_model.get("ground_truth") if isinstance(reward_model, Mapping) else next(iter(attempt.answers), None)
    text = _call(function, values | {"solution_str": attempt.output, "ground_truth": truth} | attempt.row)
    return Result(_number(function.name, json.dumps(json.loads(text).get("score")) if text.startswith("{") else text))


def evaluate_trl(function: HostedFunction, episode: Episode, problem: Problem, max_steps: int) -> Result:
    """Call a function in TRL's convention. One that takes `environments` has already run, beside the instance."""
    if takes_environments(function, problem.row):
        return episode.function_rewards[function.name]
    missing = {name: [None] for name in function.schema.get("required", ())}
    return trl_result(function.name, _call(function, missing | trl_arguments(episode, problem, max_steps)))


def trl_arguments(episode: Episode, problem: Problem, max_steps: int) -> dict[str, Any]:
    """Describe an episode as `GRPOTrainer` describes a batch of one.

    As in TRL, the completion is a string if the row's `prompt` is. With tools, it is parsed into messages.
    """
    messages, first = to_messages(episode), next(episode.of_type(Prompt))
    given, row_prompt = len(first.messages) or 1, problem.row.get("prompt")
    completion: Any = [{"role": "assistant", "content": episode.completion_text}]
    if isinstance(row_prompt, str):
        completion = episode.completion_text
    elif first.tools or len(episode.turns()) > 1:
        completion = messages[given:]
    ids = [token for text in episode.of_type(Text) for token in text.ids]
    own = {"prompts": row_prompt or messages[:given], "completions": completion, "completion_ids": ids}
    state = {"global_step": episode.policy_version, "max_steps": max_steps}
    trainer = dict.fromkeys(_TRL_TRAINER) | {"trainer_state": state}  # The function's process makes these objects.
    return {name: [value] for name, value in (problem.row | own).items() if name != "prompt"} | trainer


def trl_result(name: str, text: str) -> Result:
    """Read the list that a TRL function returned. As in TRL, None means that it does not apply, and adds nothing."""
    reply = json.loads(text) if text.startswith(("[", "{")) else None
    logged: dict[str, Any] = reply if isinstance(reply, dict) else {"rewards": reply}
    if not (isinstance(rewards := logged.get("rewards"), list) and len(rewards) == 1):
        raise ValueError(f"{name} returned {text[:40]!r}, which is not a list with one reward for each completion")
    metrics = [(key, value) for key, value in logged.get("metrics", ()) if math.isfinite(value)]
    reward = 0.0 if rewards[0] is None else _number(name, json.dumps(rewards[0]))
    return Result(reward, metrics, logged.get("columns", {}))


def _is_verl(function: HostedFunction, columns: Collection[str]) -> bool:
    return "solution_str" in function.schema["properties"] and "solution_str" not in columns


def _call(function: HostedFunction, values: Mapping[str, Any]) -> str:
    takes_all, named = function.schema.get("additionalProperties"), function.schema["properties"]
    result = function({key: value for key, value in values.items() if takes_all or key in named})
    if result.status != "ok":
        raise ValueError(f"{function.name}: {result.text[:200]}")
    return result.text


def _number(name: str, text: str) -> float:
    try:
        return as_reward(text)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None
