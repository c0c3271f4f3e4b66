"""Reward terms that are functions in the user's file."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from typing import Any

from hybridlink.errors import InputError, suggest
from tools.environments.base import as_reward
from tools.plugins.hosted import HostedFunction


@dataclass(frozen=True)
class Attempt:
    """What a reward function may ask for, by the names of its parameters. So it may for each column of `row`."""

    id: str
    question: str
    answers: tuple[str, ...]
    output: str  # the model's own words: tool results are emptied
    prediction: str | None
    score: float
    well_formed: bool
    end_reason: str | None
    results: list[dict[str, str]]  # `tool`, `status` and `text` of each call
    text_tokens: int
    latent_steps: int
    forward_passes: int
    kv_positions: int
    messages: list[dict[str, Any]]  # the whole transcript, as OpenAI's API has it
    row: dict[str, Any]


def check_functions(functions: Iterable[HostedFunction], columns: Collection[str] = ()) -> None:
    known = [*(field.name for field in fields(Attempt)), *sorted(columns)]
    seen = set()
    for function in functions:
        if function.name in seen:
            raise InputError(f"reward.functions: two functions are called {function.name!r}")
        seen.add(function.name)
        for name in function.schema.get("required", ()):
            if name not in known:
                raise InputError(
                    f"{function.file}: the reward {function.name} asks for {name!r}; {suggest(name, known)}"
                )


def evaluate(function: HostedFunction, attempt: Attempt) -> float:
    """A column that this row lacks is None, unless the function has a default for it."""
    schema = function.schema
    values = dict.fromkeys(schema.get("required", ())) | attempt.row | vars(attempt)
    takes_all = bool(schema.get("additionalProperties"))
    result = function({key: value for key, value in values.items() if takes_all or key in schema["properties"]})
    if result.status != "ok":
        raise ValueError(f"{function.name}: {result.text[:200]}")
    try:
        return as_reward(result.text)
    except ValueError as error:
        raise ValueError(f"{function.name} {error}") from None
