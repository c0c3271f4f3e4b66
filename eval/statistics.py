"""This module computes confidence intervals, pass@k and pass^k."""

import math
import statistics
from collections.abc import Sequence

_Z = 1.959964


def ci95(scores: Sequence[float]) -> tuple[float, float]:
    """Return Wilson's interval of the mean. For scores between 0 and 1, such as F1, it errs on the wide side."""
    if not _are_shares(scores):
        return _normal_ci95(scores)
    n, mean = len(scores), sum(scores) / len(scores)
    centre = mean + _Z**2 / (2 * n)
    spread = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2))
    return max(0.0, (centre - spread) / (1 + _Z**2 / n)), min(1.0, (centre + spread) / (1 + _Z**2 / n))


def paired_ci95(scores: Sequence[float], others: Sequence[float]) -> tuple[float, float]:
    """Return the interval of the mean paired difference. Half a problem is added each way, so its width is never 0."""
    differences = [score - other for score, other in zip(scores, others, strict=True)]
    if not _are_shares([*scores, *others]):
        return _normal_ci95(differences)
    n = len(differences) + 2  # This is Agresti and Min's adjustment of Wald's interval.
    mean = sum(differences) / n
    spread = _Z * math.sqrt(((sum(value**2 for value in differences) + 1) / n - mean**2) / n)
    return max(-1.0, mean - spread), min(1.0, mean + spread)


def pass_at(k: int, samples: int, right: int) -> float:
    """Return the chance that k of a problem's samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def pass_hat(k: int, samples: int, right: int) -> float:
    """Return tau-bench's pass^k: the chance that k samples, drawn without replacement, are all right."""
    return math.comb(right, k) / math.comb(samples, k)


def _are_shares(scores: Sequence[float]) -> bool:
    """Scores lie between 0 and 1, but an environment's rewards need not."""
    return all(0 <= score <= 1 for score in scores)


def _normal_ci95(values: Sequence[float]) -> tuple[float, float]:
    spread = _Z * statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return statistics.fmean(values) - spread, statistics.fmean(values) + spread
