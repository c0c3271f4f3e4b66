"""The engine drives `hf`, `vllm` and `vllm_native`, which are in `rollout.backends`, through these protocols."""

from collections.abc import Callable, Mapping
from typing import Protocol

from rollout.engine.sequence import Mode, Sequence


class Backend(Protocol):
    """A back end runs forward passes, and gives each sequence its next input. The sequence applies the rules."""

    context: int  # One sequence may take this many positions.

    @property
    def modes(self) -> tuple[Mode, ...]:
        """The back end advances the sequences that are in these modes."""

    def step(self, ready: list[Sequence]) -> None:
        """Advance these sequences, oldest first. It may take several calls before any of them moves."""

    def cancel(self, sequence: Sequence) -> None:
        """Stop working on a sequence, and free its KV cache."""


class LocalBackend(Backend, Protocol):
    """This is `hf`, which runs the engine's own model. It can share an engine with another back end."""

    positions_computed: int
    batches_computed: int

    @property
    def cached(self) -> Mapping[Sequence, int]: ...

    def step(self, ready: list[Sequence], meanwhile: Callable[[], None] | None = None) -> None: ...

    def hand_over(self, sequence: Sequence, heir: Sequence) -> None: ...

    def reset_cache(self) -> None: ...

    def sleep(self) -> None: ...
