"""The loop detector tells when a sequence only repeats itself. It runs at every step, so it has to be cheap."""

import math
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
        self._new_tokens: list[int] = []
        self._check_after = 1 if window else math.inf  # No loop can be complete with fewer new tokens.
        self._span = max(window, _CYCLES * _TOKEN_PERIODS) + _TOKEN_PERIODS
        self._unchecked: list[Tensor] = []
        self._directions: deque[np.ndarray] = deque(maxlen=_LATENT_PERIODS)  # The newest comes first.
        self._latent_runs: dict[int, int] = {}  # For each period, this many steps in a row have repeated.

    def token(self, token: int) -> bool:
        self._new_tokens.append(token)
        return len(self._new_tokens) >= self._check_after and self._tokens_loop()

    def open_span(self) -> None:
        self._unchecked.clear()
        self._directions.clear()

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

    def _tokens_loop(self) -> bool:
        window, half = self._window, self._window // 2 + 1
        recent = self._recent = self._recent[-self._span :] + "".join(map(chr, self._new_tokens))
        self._new_tokens, self._check_after = [], 1
        if recent.rfind(recent[-half:], -half - _TOKEN_PERIODS, -1) < 0:  # No window with these tokens can repeat.
            self._check_after = window - half + 1
            return False
        tail, end = recent[-window:], len(recent) - 1
        while (start := recent.rfind(tail, -window - _TOKEN_PERIODS, end)) >= 0:
            period = len(recent) - len(tail) - start
            if recent[:-period].endswith(recent[-max(window, _CYCLES * period) :]):
                return True
            end = start + len(tail) - 1
        return False
