"""Telling when a sequence only repeats itself. It runs for every sequence at every step, so it has to be cheap."""

from collections import deque

import numpy as np
from torch import Tensor

_TOKEN_PERIODS = 128
_LATENT_PERIODS = 16
_SAME_DIRECTION = 0.995
_CYCLES = 3  # repeats that a long cycle needs, whatever the window


class LoopDetector:
    """For each period, counts the steps in a row that equal the step one period back."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._tokens = 0
        self._places: dict[int, list[int]] = {}  # where each token has lately been
        self._token_runs: dict[int, int] = {}  # by period; those that are not 0
        self._unchecked: list[Tensor] = []
        self._directions: deque[np.ndarray] = deque(maxlen=_LATENT_PERIODS)  # newest first
        self._latent_runs: dict[int, int] = {}

    def token(self, token: int) -> bool:
        if not self._window:
            return False
        self._unchecked.clear()
        self._directions.clear()
        now = self._tokens = self._tokens + 1
        places = [place for place in self._places.get(token, ()) if now - place <= _TOKEN_PERIODS]
        self._token_runs = _extended(self._token_runs, [now - place for place in places])
        self._places[token] = [*places, now]
        return self._looping(self._token_runs)

    def latent(self, vector: Tensor) -> bool:
        if not self._window:
            return False
        self._unchecked.append(vector)
        if not self._directions and len(self._unchecked) <= self._window:  # most spans end before they could loop
            return False
        for latent in self._unchecked:
            direction = latent.float().numpy()
            direction = direction / max(float(np.linalg.norm(direction)), 1e-12)
            periods = [back for back, old in enumerate(self._directions, 1) if direction @ old > _SAME_DIRECTION]
            self._latent_runs = _extended(self._latent_runs, periods)
            self._directions.appendleft(direction)
        self._unchecked.clear()
        return self._looping(self._latent_runs)

    def _looping(self, runs: dict[int, int]) -> bool:
        return any(run >= self._window and run >= _CYCLES * period for period, run in runs.items())


def _extended(runs: dict[int, int], periods: list[int]) -> dict[int, int]:
    return {period: runs.get(period, 0) + 1 for period in periods}
