"""Reward terms that are functions in the user's file."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields

from hybridlink.errors import InputError, suggest
from tools.plugins.hosted import HostedFunction


@dataclass(frozen=True)
class Attempt:
    """What a reward function may ask for, by the names of its parameters."""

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


def check_functions(functions: Iterable[HostedFunction]) -> None:
    known = [field.name for field in fields(Attempt)]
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
    schema = function.schema
    takes_all = bool(schema.get("additionalProperties"))
    result = function(
        {key: value for key, value in asdict(attempt).items() if takes_all or key in schema["properties"]}
    )
    if result.status != "ok":
        raise ValueError(f"{function.name}: {result.text[:200]}")
    try:
        value = float({"true": "1", "false": "0"}.get(result.text, result.text))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{function.name} returned {result.text[:40]!r}, which is not a finite number")
    return value
