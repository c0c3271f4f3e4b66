"""What the engine asks of a back end. `hf`, `vllm` and `vllm_native` in `rollout.backends` are peers behind it."""

from collections.abc import Callable, Mapping
from typing import Protocol

from rollout.engine.sequence import Mode, Sequence


class Backend(Protocol):
    """Runs forward passes, and gives each sequence its next token or vector. The sequence applies the rules."""

    context: int  # positions that one sequence may take

    @property
    def modes(self) -> tuple[Mode, ...]:
        """Those in which it advances a sequence."""

    def step(self, ready: list[Sequence]) -> None:
        """Advance these sequences, oldest first. It may take several calls before any of them moves."""

    def cancel(self, sequence: Sequence) -> None:
        """Stop working on a sequence, and free its KV cache."""


class LocalBackend(Backend, Protocol):
    """`hf`, whose weights are those of the engine's own model. It can share an engine with another back end."""

    positions_computed: int
    batches_computed: int

    @property
    def cached(self) -> Mapping[Sequence, int]: ...

    def step(self, ready: list[Sequence], meanwhile: Callable[[], None] | None = None) -> None: ...

    def hand_over(self, sequence: Sequence, heir: Sequence) -> None: ...

    def reset_cache(self) -> None: ...

    def sleep(self) -> None: ...
