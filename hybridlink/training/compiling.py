"""Training compiles each layer, which fuses its norms, rotary embeddings, SwiGLU and the LM head's loss.

Attention stays eager, so a new packing of sequences compiles nothing, and all layers of a kind share their kernels.
"""

import torch
from torch import nn
from transformers import AttentionInterface, GradientCheckpointingLayer

from hybridlink.model.attention import IMPLEMENTATION
from hybridlink.model.devices import close, passes_check
from hybridlink.model.head import target_logprobs
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.quantised import Nf4Linear
from hybridlink.model.recurrent import find_mixers

_UNTRACED_ATTENTION = f"{IMPLEMENTATION}_untraced"


def compile_model(model: HybridModel, asked: bool | None = True, sharded_weights: bool = False) -> None:
    """Compile the model in place if that is `asked` for, by default on a GPU, and if torch's compiler works here.

    A layer with experts or a recurrent part has shapes that depend on the data, so only its norms and dense MLPs are
    compiled. Under QLoRA and ZeRO-3 only the norms are, as other code fetches each linear layer's weights.
    """
    if not (model.device.type == "cuda" if asked is None else asked):
        return
    values = torch.linspace(1, 2, 8, device=model.device)[None]  # Inductor needs a C compiler, and on a GPU Triton too.
    if not passes_check(
        "torch.compile",
        "training runs without it",
        lambda: close(torch.compile(lambda x: x.sin())(values), values.sin()),
    ):
        return
    torch.compiler.reset()  # The graphs of an earlier stage would count towards the limit on recompiling.
    whole_layers = model.config.get_text_config()._attn_implementation == IMPLEMENTATION and not sharded_weights
    if whole_layers:
        AttentionInterface.register(_UNTRACED_ATTENTION, torch.compiler.disable(AttentionInterface()[IMPLEMENTATION]))
        model.backbone.set_attn_implementation(_UNTRACED_ATTENTION)
    pending = [model.backbone]
    while pending:
        module = pending.pop()
        name = type(module).__name__
        if (
            name.endswith("Norm")
            or (name.endswith("MLP") and not sharded_weights and _is_dense(module))
            or (isinstance(module, GradientCheckpointingLayer) and whole_layers and _is_dense(module))
        ):
            module.forward = torch.compile(module.forward, dynamic=True)
        else:
            pending += module.children()
    model.head.target_logprobs = torch.compile(target_logprobs, dynamic=True)


def _is_dense(layer: nn.Module) -> bool:
    return not find_mixers(layer) and not any(
        "experts" in name or isinstance(module, Nf4Linear) for name, module in layer.named_modules()
    )
