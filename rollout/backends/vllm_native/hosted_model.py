"""A `HybridModel` whose backbone lives in vLLM. It holds no weights but the link's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hybridlink.model.head import Head
from hybridlink.model.hybrid import Embedder, HybridModel, Profile, context_length
from hybridlink.model.link import HybridLink
from hybridlink.model.renderer import Codec


class HostedModel(HybridModel):
    """It embeds, thinks and gives logits. Forward passes are vLLM's to run."""

    def __init__(
        self, hosted: Any, config: Any, codec: Codec, link: HybridLink | None, profile: Profile | None
    ) -> None:
        nn.Module.__init__(self)
        self.backbone = nn.Module()
        self.config, self.codec, self.link, self.profile = config, codec, link, profile
        self.embedder = Embedder(hosted.embed_tokens, codec.anchors)
        self.head = _HostedHead(hosted.token_logits, codec, like=next(hosted.parameters()))
        self.max_context, self.packs = context_length(config), False
        self.requires_grad_(False).eval()


class _HostedHead(Head):
    def __init__(self, logits: Callable[[Tensor], Tensor], codec: Codec, like: Tensor) -> None:
        nn.Module.__init__(self)
        self._logits, self.size = logits, codec.size
        self.weight = nn.Parameter(torch.empty(0).to(like))  # it tells the model's device and dtype
        self.anchors = list(codec.anchors) if min(codec.anchors) >= 0 else []

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden.to(self.weight.dtype))[:, : self.size].float()

    def rules_out(self, hidden: Tensor, token: int) -> list[bool]:
        return [False] * len(hidden)  # vLLM offers its head only as a whole
