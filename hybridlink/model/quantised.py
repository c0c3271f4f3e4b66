"""QLoRA holds the frozen weights under the LoRA adapters in four bits, through bitsandbytes."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from hybridlink.config.run import RunSettings
from hybridlink.errors import InputError
from hybridlink.utils.installation import install_command


class Nf4Linear(nn.Module):
    """This frozen linear layer computes in NF4. Its exact weight stays in the host's RAM, for merging the adapter."""

    def __init__(self, linear: nn.Linear) -> None:
        import bitsandbytes

        super().__init__()
        # Neither form is registered, so that DDP does not broadcast it and `to` does not move it.
        self._packed, self._scales = bitsandbytes.functional.quantize_4bit(
            linear.weight.data, quant_type="nf4", compress_statistics=True
        )
        self._exact = (nn.Parameter(linear.weight.data.cpu(), requires_grad=False),)
        self._matmul, self.bias = bitsandbytes.matmul_4bit, linear.bias

    @property
    def weight(self) -> nn.Parameter:
        return self._exact[0]

    def forward(self, inputs: Tensor) -> Tensor:
        return self._matmul(inputs, self._packed, bias=self.bias, quant_state=self._scales)


def check_quantisable(config: RunSettings) -> None:
    if not (config.lora and config.lora.quantize):
        return
    if config.deepspeed:
        raise InputError("lora.quantize: DeepSpeed cannot shard 4-bit weights; leave out `deepspeed`")
    if not importlib.util.find_spec("bitsandbytes"):
        raise InputError(f"lora.quantize needs bitsandbytes, which is not installed; run `{install_command('qlora')}`")


def quantise_adapted_layers(backbone: Any) -> None:
    for module in [*backbone.modules()]:
        if type(getattr(module, "base_layer", None)) is nn.Linear:
            module.base_layer = Nf4Linear(module.base_layer)


def named_weights(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the module's parameters, and then the exact weights of its quantised layers."""
    yield from module.named_parameters()
    for name, layer in module.named_modules():
        if isinstance(layer, Nf4Linear):
            yield f"{name}.weight", layer.weight
