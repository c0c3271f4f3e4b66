"""The LM head, applied only where a token is wanted."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from hybridlink.model.prepacked import linear
from hybridlink.model.renderer import Renderer

CHUNK_LOGITS = 1 << 25  # fp32 logits held at once in training: 128 MiB
_RIVALS = 1024  # the first tokens of a vocabulary, which are mostly its commonest


def complement(logprobs: Tensor) -> Tensor:
    """log(1 - p), kept finite."""
    return (-logprobs.clamp(max=-1e-7).expm1()).log()


class Head(nn.Module):
    """Shares the backbone's output weights. It is a module so that ZeRO-3 gathers them once for all chunks."""

    def __init__(self, backbone: Any, renderer: Renderer) -> None:
        super().__init__()
        output, config = backbone.get_output_embeddings(), backbone.config.get_text_config()
        self.weight: nn.Parameter = output.weight
        self.bias: nn.Parameter | None = output.bias
        self.anchor_shift: nn.Parameter | None = None  # see HybridModel.train_only_anchor_rows
        self.size = renderer.size  # spare rows beyond the tokenizer are not tokens
        self.anchors = list(renderer.anchors) if min(renderer.anchors) >= 0 else []
        self.scale: float = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.softcap: float | None = getattr(config, "final_logit_softcapping", None)

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.weight.dtype)
        logits = linear(hidden, self.weight, self.bias)[:, : self.size].float()
        if self.anchor_shift is not None:
            logits[:, self.anchors] += F.linear(hidden.float(), self.anchor_shift.float())
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def rules_out(self, hidden: Tensor, token: int) -> list[bool]:
        """The rows in which a few rivals already show that `token` is not the best. The others need `logits`."""
        if self.anchor_shift is not None or not hidden.is_cpu:  # a GPU would have to stop for the answer
            return [False] * len(hidden)
        hidden = hidden.to(self.weight.dtype)
        rivals, own = (
            F.linear(hidden, self.weight[part], None if self.bias is None else self.bias[part])
            for part in (slice(min(_RIVALS, token)), slice(token, token + 1))
        )
        return (rivals > own).any(-1).tolist()

    def mask_logits(self, logits: Tensor, logit_mask: Tensor) -> Tensor:
        """Rule out, in place, the anchors that each row's bit set names."""
        if self.anchors:
            bits = 1 << torch.arange(len(self.anchors), device=logit_mask.device)
            logits[:, self.anchors] = logits[:, self.anchors].masked_fill(logit_mask[:, None] & bits > 0, -torch.inf)
        return logits

    def forward(self, hidden: Tensor, targets: Tensor, logit_mask: Tensor, temperature: float = 1.0) -> Tensor:
        """Each target's log-prob. Long inputs go in chunks, whose logits the backward pass computes again."""
        rows = max(1, CHUNK_LOGITS // self.size)
        if len(hidden) <= rows:
            return self._logprobs(hidden, targets, logit_mask, temperature)
        chunks = zip(hidden.split(rows), targets.split(rows), logit_mask.split(rows), strict=True)
        return torch.cat([checkpoint(self._logprobs, *chunk, temperature, use_reentrant=False) for chunk in chunks])

    def _logprobs(self, hidden: Tensor, targets: Tensor, logit_mask: Tensor, temperature: float) -> Tensor:
        return -F.cross_entropy(
            self.mask_logits(self.logits(hidden) / temperature, logit_mask), targets, reduction="none"
        )
