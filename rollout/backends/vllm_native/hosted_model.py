"""This `HybridModel` holds no weights but the link's, because its backbone lives in vLLM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hybridlink.model.agent_config import AgentConfig, Link
from hybridlink.model.backbone import context_length
from hybridlink.model.head import Head, maskable_ids
from hybridlink.model.hybrid import Embedder, HybridModel
from hybridlink.model.renderer import Renderer


class HostedModel(HybridModel):
    """The model embeds, runs its link and gives logits, but only vLLM runs forward passes."""

    def __init__(
        self,
        embed: Callable[[Tensor], Tensor],
        logits: Callable[[Tensor], Tensor],
        device: torch.device,
        dtype: torch.dtype,
        config: Any,
        renderer: Renderer,
        link: Link | None,
        agent_config: AgentConfig | None,
    ) -> None:
        nn.Module.__init__(self)
        self.backbone = nn.Module()
        self.config, self.renderer, self.link, self.agent_config = config, renderer, link, agent_config
        self.embedder = Embedder(embed, renderer.anchors)
        self.head = _HostedHead(logits, renderer, torch.empty(0, device=device, dtype=dtype))
        self.max_context, self.packs = context_length(config), False
        self.requires_grad_(False).eval()


class _HostedHead(Head):
    def __init__(self, logits: Callable[[Tensor], Tensor], renderer: Renderer, empty: Tensor) -> None:
        nn.Module.__init__(self)
        self._logits, self.size = logits, renderer.size
        self.weight = nn.Parameter(empty)  # It gives the model its device and dtype.
        self.anchors = list(renderer.anchors) if min(renderer.anchors) >= 0 else []
        self.maskable = torch.tensor(maskable_ids(renderer.anchors, renderer.stop_ids), device=empty.device).long()

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden.to(self.weight.dtype))[:, : self.size].float()
