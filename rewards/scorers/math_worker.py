"""This module runs in Math-Verify's worker processes. Importing it limits the process's memory."""

import logging
import os
import resource
import warnings
from contextlib import suppress
from fractions import Fraction
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from rewards.scorers.numbers import close

_MEMORY = 4 << 30
_BOXED = [LatexExtractionConfig(boxed_match_priority=0)]


def equivalent(answer: str, gold: str) -> bool:
    """Math-Verify's own time limits are off: the caller has one that also holds in a big-number operation."""
    guess, truth = (parse(f"\\boxed{{{text}}}", _BOXED, "first_match", "first_match", None) for text in (answer, gold))
    if not (guess and truth):
        return False
    # One side did not parse, so only the normalised texts can be compared.
    if isinstance(guess[0], str) or isinstance(truth[0], str):
        return "".join(str(guess[-1]).split()) == "".join(str(truth[-1]).split())
    percent = "%" in answer + gold
    if _same(guess[0], truth[0], percent):
        return True
    # "1/2 or 0.5" is one answer in two forms.
    forms = guess[0].args if isinstance(guess[0], sympy.FiniteSet) and isinstance(truth[0], sympy.Expr) else ()
    return bool(forms) and all(_same(form, truth[0], percent) for form in forms)


def _same(guess: Any, truth: Any, percent: bool) -> bool:
    if not verify(truth, guess, timeout_seconds=None):
        return False
    # Math-Verify rounds to six decimals, under which all small numbers are equal.
    if not percent and all(isinstance(side, sympy.Expr) and side.is_number and side.is_real for side in (guess, truth)):
        with suppress(TypeError, ValueError):
            return close(*(Fraction(str(sympy.N(side, 30))) for side in (guess, truth)))
    return True


os.environ["OPENBLAS_NUM_THREADS"] = "1"  # If sympy loads NumPy, a buffer for each core would exceed the memory limit.
logging.disable()
warnings.simplefilter("ignore")
with suppress(ValueError, OSError):
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
# This loads the grammar, which should not count against an answer. Math-Verify hides its parser's errors, so a broken
# installation would otherwise mark every formula wrong.
if not equivalent("x+1", "1+x"):
    raise ImportError("it cannot parse x+1; check the versions of latex2sympy2_extended and antlr4-python3-runtime")
