"""Intervals, and pass@k."""

import math
from collections.abc import Sequence

_Z = 1.959964


def ci95(scores: Sequence[float]) -> tuple[float, float]:
    """Wilson's interval. For scores between 0 and 1, such as F1, it errs on the wide side."""
    n, mean = len(scores), sum(scores) / len(scores)
    centre = mean + _Z**2 / (2 * n)
    spread = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2))
    return max(0.0, (centre - spread) / (1 + _Z**2 / n)), min(1.0, (centre + spread) / (1 + _Z**2 / n))


def paired_ci95(scores: Sequence[float], others: Sequence[float]) -> tuple[float, float]:
    """Of the mean difference on the same problems. Half a problem is added each way, so it never has width 0."""
    differences = [score - other for score, other in zip(scores, others, strict=True)]
    n = len(differences) + 2  # Agresti and Min's adjustment of Wald's interval
    mean = sum(differences) / n
    spread = _Z * math.sqrt(((sum(value**2 for value in differences) + 1) / n - mean**2) / n)
    return max(-1.0, mean - spread), min(1.0, mean + spread)


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of a problem's samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)
