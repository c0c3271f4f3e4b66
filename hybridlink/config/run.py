"""The settings of any training run, apart from its data and tools."""

from pathlib import Path

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from hybridlink.config.loader import Settings


class Lora(Settings):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    targets: tuple[str, ...] = ()  # module names; none: every linear layer but the head


class RunSettings(Settings):
    model: str  # a folder or a Hub id
    output: Path
    seed: NonNegativeInt = 42
    lora: Lora | None = None
    freeze_embeddings: bool = False  # all rows of the embeddings and the head but the anchors'
    gradient_checkpointing: bool = False
    deepspeed: Path | None = None
    max_grad_norm: PositiveFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0
    save_every: PositiveInt = 100
    keep_last: PositiveInt = 2
