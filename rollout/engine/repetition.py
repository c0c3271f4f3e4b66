"""The loop detector tells when a sequence only repeats itself. It runs at every step, so it has to be cheap."""

from collections import deque

import numpy as np
from torch import Tensor

_TOKEN_PERIODS = 128
_LATENT_PERIODS = 16
_SAME_DIRECTION = 0.995
_CYCLES = 3  # A long cycle has to repeat this many times, whatever the window.


class LoopDetector:
    """A sequence loops once `window` steps in a row each equal the step one period before it."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._recent = ""  # Each token is one character, so that string search finds the periods.
        self._span = max(window, _CYCLES * _TOKEN_PERIODS) + _TOKEN_PERIODS
        self._unchecked: list[Tensor] = []
        self._directions: deque[np.ndarray] = deque(maxlen=_LATENT_PERIODS)  # The newest comes first.
        self._latent_runs: dict[int, int] = {}  # For each period, this many steps in a row have repeated.

    def token(self, token: int) -> bool:
        if not self._window:
            return False
        self._unchecked.clear()
        self._directions.clear()
        recent = self._recent = self._recent[-self._span :] + chr(token)
        tail, end = recent[-self._window :], len(recent) - 1
        while (start := recent.rfind(tail, -self._window - _TOKEN_PERIODS, end)) >= 0:
            period = len(recent) - len(tail) - start
            if recent[:-period].endswith(recent[-max(self._window, _CYCLES * period) :]):
                return True
            end = start + len(tail) - 1
        return False

    def latent(self, vector: Tensor) -> bool:
        if not self._window:
            return False
        self._unchecked.append(vector)
        if not self._directions and len(self._unchecked) <= self._window:  # Most spans end before they could loop.
            return False
        for latent in self._unchecked:
            direction = latent.float().numpy()
            direction = direction / max(float(np.linalg.norm(direction)), 1e-12)
            periods = [back for back, old in enumerate(self._directions, 1) if direction @ old > _SAME_DIRECTION]
            self._latent_runs = {period: self._latent_runs.get(period, 0) + 1 for period in periods}
            self._directions.appendleft(direction)
        self._unchecked.clear()
        return any(run >= max(self._window, _CYCLES * period) for period, run in self._latent_runs.items())
