"""What the engine asks of a back end. `hf`, `vllm` and `vllm_native` in `rollout.backends` are peers behind it."""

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
