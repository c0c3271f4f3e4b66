"""Telling when a row only repeats itself."""

import numpy as np

_TOKEN_PERIODS = 128
_LATENT_PERIODS = 16
_SAME_DIRECTION = 0.995
_CYCLES = 3  # repeats that a long cycle needs, whatever the window


class LoopDetector:
    """For each period, counts the steps in a row that equal the step one period back."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._tokens = np.full(_TOKEN_PERIODS, -1)  # newest first
        self._token_runs = np.zeros(_TOKEN_PERIODS, dtype=int)
        self._latents: list[np.ndarray] = []
        self._latent_runs = np.zeros(_LATENT_PERIODS, dtype=int)

    def token(self, token: int) -> bool:
        self._latents.clear()
        self._token_runs = (self._token_runs + 1) * (self._tokens == token)
        self._tokens = np.concatenate([[token], self._tokens[:-1]])
        return self._looping(self._token_runs)

    def latent(self, vector: np.ndarray) -> bool:
        direction = vector / max(float(np.linalg.norm(vector)), 1e-12)
        same = np.zeros(_LATENT_PERIODS, dtype=bool)
        same[: len(self._latents)] = [direction @ earlier > _SAME_DIRECTION for earlier in self._latents]
        self._latent_runs = (self._latent_runs + 1) * same
        self._latents = [direction, *self._latents[: _LATENT_PERIODS - 1]]
        return self._looping(self._latent_runs)

    def _looping(self, runs: np.ndarray) -> bool:
        needed = np.maximum(self._window, _CYCLES * np.arange(1, len(runs) + 1))
        return bool(self._window and (runs >= needed).any())
