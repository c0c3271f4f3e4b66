"""The process in which Math-Verify runs: a JSON pair in, a verdict out, one line each."""

import json
import logging
import resource
import sys
from contextlib import suppress
from fractions import Fraction

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from rewards.scorers.numbers import close

_MEMORY = 4 << 30


def equivalent(answer: str, gold: str) -> bool:
    guess, truth = (
        parse(f"\\boxed{{{text}}}", [LatexExtractionConfig(boxed_match_priority=0)], "no_fallback", "first_match")
        for text in (answer, gold)
    )
    if not (guess and truth and verify(truth, guess)):
        return False
    # Math-Verify rounds to six decimals, under which all small numbers are equal.
    values = [part[0] for part in (guess, truth)]
    if (
        all(isinstance(value, sympy.Expr) and value.is_number and value.is_real for value in values)
        and "%" not in answer + gold
    ):
        with suppress(TypeError, ValueError):
            return close(*(Fraction(str(sympy.N(value, 30))) for value in values))
    return True


def main() -> None:
    logging.disable()
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    equivalent("x+1", "1+x")  # the first call loads the grammar, which should not count against an answer
    print("ready", flush=True)
    for line in sys.stdin:
        print(json.dumps(equivalent(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
