"""Regional `torch.compile` for training: the backbone's norms and MLPs, and the head's loss.

Attention stays eager, so a new packing of sequences compiles nothing, and all layers share their kernels.
"""

import torch
from torch import nn

from hybridlink.model.head import target_logprobs
from hybridlink.model.hybrid import HybridModel
from hybridlink.utils.console import log


def compile_model(model: HybridModel, sharded_weights: bool = False) -> None:
    """Compile in place, if torch's compiler works here. Under ZeRO-3 the MLPs stay eager, for the hooks inside them."""
    if fault := _compiler_fault(model.device):
        log.warning("compile: torch.compile does not work here, so training runs without it (%s)", fault)
        return
    for module in model.backbone.modules():
        name = type(module).__name__
        if isinstance(module, nn.LayerNorm) or name.endswith("Norm") or (name.endswith("MLP") and not sharded_weights):
            module.forward = torch.compile(module.forward, dynamic=True)
    model.head.target_logprobs = torch.compile(target_logprobs, dynamic=True)


def _compiler_fault(device: torch.device) -> str | None:
    """Inductor needs a C compiler, and on a GPU Triton too."""
    values = torch.linspace(-1, 1, 8, device=device)
    try:
        torch.testing.assert_close(torch.compile(lambda x: x.sin() * x)(values), values.sin() * values)
    except Exception as error:  # its failures share no base class
        return " ".join(str(error).split())[:200]
    return None
