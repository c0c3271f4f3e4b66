"""A `Plan` holds what a run needs, and prints it for `--dry-run`."""

from dataclasses import dataclass

import torch

from hybridlink.errors import InputError, suggest
from hybridlink.training.estimate.memory import GIB, Parts, Rank
from hybridlink.training.throughput import CARDS, Card, card_named, card_of

GPUS_PER_NODE = 8
MFU = 0.35
PROCESS_RAM = 4 * GIB  # Python, torch and the CUDA libraries take this much.
CUDA_CONTEXT = 0.7 * GIB  # Each process on a GPU has one.
_NCCL = 1.5 * GIB
_CACHED_SHARE = 0.1
_CACHED, _CONTEXTS = "cached blocks", "CUDA and NCCL contexts"


def choose_card(name: str | None) -> Card:
    """Without a name, return this machine's GPU if it is a known one, or else an H100."""
    if name is None:
        return (card_of(torch.device("cuda")) if torch.cuda.is_available() else None) or CARDS["h100"]
    if not (card := card_named(name)):
        raise InputError(f"--card {name}: no such card is known; {suggest(name, CARDS)}")
    return card


def with_overheads(tensors: Parts, processes: int = 1, nccl: bool = False) -> Parts:
    """Add what a GPU holds beside tensors: blocks that torch's allocator keeps but cannot reuse, and contexts."""
    churning = sum(tensors.values()) - tensors.get("weights", 0) - tensors.get("optimizer", 0)
    return tensors | {_CACHED: GIB / 2 + _CACHED_SHARE * churning, _CONTEXTS: processes * CUDA_CONTEXT + nccl * _NCCL}


def training_seconds(rank: Rank, card: Card, forward_flops: float, gpus: int) -> float:
    """Return the seconds of a forward and a backward pass. Gradient checkpointing repeats the forward one."""
    return (3 + rank.config.gradient_checkpointing) * forward_flops / (gpus * MFU * card.flops)


def common_assumptions(rank: Rank) -> list[str]:
    offloads = rank.offloads("optimizer") or rank.offloads("param")
    return [
        f"bf16, flash attention, and nodes of up to {GPUS_PER_NODE} GPUs.",
        f"Cached blocks are {_CACHED_SHARE:.0%} of what comes and goes. A CUDA context takes "
        f"{CUDA_CONTEXT / GIB:.1f} GiB, and NCCL {_NCCL / GIB:.1f} GiB.",
        f"Training runs at {MFU:.0%} of the card's peak. "
        f"The time leaves out starting, saving and validation{', and what offloading costs' * offloads}.",
    ]


@dataclass(frozen=True)
class Plan:
    card: Card
    gpus: int
    phases: dict[str, Parts]  # The fullest GPU holds these at the moments when its memory may peak.
    update_tensors: float  # The metric `peak_memory_gib` measures these bytes, which leave out the overheads.
    host_ram: float  # This is the RAM of the fullest node.
    disk: float
    seconds: float
    assumptions: list[str]
    remedies: str  # These are printed for a run that does not fit.
    faults: tuple[str, ...] = ()  # These are reasons why it does not fit, other than its peak.

    @property
    def peak_gib(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values()) / GIB

    @property
    def fits(self) -> bool:
        return self.peak_gib <= self.card.memory_gib and not self.faults

    def __str__(self) -> str:
        verdict = "It should fit." if self.fits else "It DOES NOT FIT."
        lines = [
            f"Estimated memory per device: {self.peak_gib:.1f} of {self.card.memory_gib:.1f} GiB, "
            f"on {self.gpus} x {self.card.name}. {verdict}",
            *self.faults,
            *[f"To make room: {self.remedies}."] * (self.peak_gib > self.card.memory_gib),
            "",
            *self._table(),
            "",
            f"Host RAM: {self.host_ram / GIB:,.0f} GiB a node",
            f"Disk: {self.disk / GIB:,.1f} GiB in the run folder, at the most",
            f"Time: {self.seconds / 3600:,.1f} hours",
            "",
            "These are estimates, which `make gpu-check` compares with real runs. They assume:",
            *(f"- {line}" for line in self.assumptions),
        ]
        return "\n".join(lines)

    def _table(self) -> list[str]:
        phases = self.phases.values()
        names = dict.fromkeys(name for parts in phases for name, size in parts.items() if size >= GIB / 20)
        ordered = sorted(names, key=(_CACHED, _CONTEXTS).__contains__)
        sizes = {name: [parts.get(name, 0) for parts in phases] for name in ordered}
        sizes["total"] = [sum(parts.values()) for parts in phases]
        rows = {name: [f"{size / GIB:.1f}" if size else "" for size in row] for name, row in sizes.items()}
        return [
            f"  {name:<24}{''.join(f'{cell:>16}' for cell in cells)}".rstrip()
            for name, cells in {"GiB": [*self.phases], **rows}.items()
        ]
