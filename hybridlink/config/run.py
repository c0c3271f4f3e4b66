"""Every training run has these settings, beside those of its data and tools."""

from pathlib import Path

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from hybridlink.config.loader import Settings


class Lora(Settings):
    rank: PositiveInt = 16
    """The rank of the adapters."""
    alpha: PositiveFloat = 32
    """An adapter's output is scaled by alpha / rank."""
    targets: tuple[str, ...] = ()
    """The names of the modules to adapt. By default, every linear layer but the head is adapted."""
    quantize: bool = False
    """QLoRA, for SFT: hold the adapted layers' frozen weights in 4-bit NF4. It needs the extra `qlora`."""


class RunSettings(Settings):
    model: str
    """The model to start from: a folder or a Hub id."""
    output: Path
    """The run folder."""
    seed: NonNegativeInt = 42
    """The seed of the data's order, of new weights and of sampling."""
    lora: Lora | None = None
    """Train LoRA adapters in place of the backbone's weights; checkpoints hold them merged."""
    freeze_embeddings: bool = False
    """Freeze all rows of the embeddings and the head but the anchors'."""
    gradient_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass: far less memory for a third more time."""
    compile: bool | None = None
    """Fuse each layer's norms, rotary embedding and MLP, and the head's loss, with torch.compile. By default this is on
    for a GPU. The first update takes longer."""
    cpu_bf16: bool = False
    """Train in mixed precision, as on a GPU, if the CPU has bf16 instructions (AVX512-BF16 or AMX)."""
    deepspeed: Path | None = None
    """A DeepSpeed config, which shards the optimizer (ZeRO-2) or the weights too (ZeRO-3). One rank uses it only to
    offload."""
    max_grad_norm: PositiveFloat = 1.0
    """The norm to which gradients are clipped."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    save_every: PositiveInt = 100
    """The number of updates between checkpoints."""
    keep_last: PositiveInt = 2
    """The number of checkpoints to keep."""
