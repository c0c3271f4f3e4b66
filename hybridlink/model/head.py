"""The LM head is applied only where a token is wanted."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hybridlink.model.prepacked import linear
from hybridlink.model.renderer import Renderer

CHUNK_LOGITS = 1 << 25  # Training holds this many fp32 logits at once, which is 128 MiB.
GPU_CHUNK_LOGITS = 1 << 28  # This is 1 GiB. With fewer rows, a GPU would wait for the weights.
_RIVALS = 1024  # the first tokens of a vocabulary, which are mostly its commonest


def complement(logprobs: Tensor) -> Tensor:
    """Return log(1 - p), kept finite."""
    return (-logprobs.clamp(max=-1e-7).expm1()).log()


class Head(nn.Module):
    """The head shares the backbone's output weights. As a module, it has ZeRO-3 gather them once for all chunks."""

    def __init__(self, backbone: Any, renderer: Renderer) -> None:
        super().__init__()
        output, config = backbone.get_output_embeddings(), backbone.config.get_text_config()
        self.weight: nn.Parameter = output.weight
        self.bias: nn.Parameter | None = output.bias
        self.anchor_shift: nn.Parameter | None = None  # `HybridModel.train_only_anchor_rows` sets this.
        self.size = renderer.size  # Spare rows beyond the tokenizer are not tokens.
        self.anchors = list(renderer.anchors) if min(renderer.anchors) >= 0 else []
        self.scale: float = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.softcap: float | None = getattr(config, "final_logit_softcapping", None)
        # Indexing with a list would copy it to the device, and wait for that, at every call.
        self.anchor_ids: Tensor
        self.register_buffer(
            "anchor_ids", torch.tensor(self.anchors, device=self.weight.device).long(), persistent=False
        )
        self.target_logprobs = target_logprobs  # `compile_model` puts the compiled function here.

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.weight.dtype)
        products = linear(hidden, self.weight, self.bias)
        return _logits(products, self._shifts(hidden), self.anchor_ids, self.size, self.scale, self.softcap)

    def _shifts(self, hidden: Tensor) -> Tensor | None:
        return None if self.anchor_shift is None else F.linear(hidden.float(), self.anchor_shift.float())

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
        return _masked(logits, logit_mask, self.anchor_ids)

    def forward(self, hidden: Tensor, targets: Tensor, logit_mask: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the log-prob of each of `targets`, which are [rows] or [rows, n].

        Long inputs go in chunks of rows, whose logits the backward pass computes again.
        """
        hidden = hidden.to(self.weight.dtype)
        settings = (self.anchor_ids, self.size, self.scale, self.softcap, temperature)

        def logprobs(products: Tensor, shifts: Tensor | None, part: slice) -> Tensor:
            return self.target_logprobs(products, shifts, targets[part], logit_mask[part], *settings)

        rows = max(1, (CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS) // self.size)
        if len(hidden) <= rows:
            return logprobs(linear(hidden, self.weight, self.bias), self._shifts(hidden), slice(None))
        return _Chunked.apply(hidden, self.weight, self.bias, self._shifts(hidden), logprobs, rows)


def target_logprobs(
    products: Tensor,
    shifts: Tensor | None,
    targets: Tensor,
    logit_mask: Tensor,
    anchors: Tensor,
    size: int,
    scale: float,
    softcap: float | None,
    temperature: float,
) -> Tensor:
    """Compute all that follows the head's matrix product, so that it can be compiled as one kernel."""
    logits = _logits(products, shifts, anchors, size, scale, softcap)
    if temperature != 1:
        logits = logits / temperature
    logits = _masked(logits, logit_mask, anchors)
    if targets.ndim == 2:
        return logits.log_softmax(-1).gather(1, targets)
    return -F.cross_entropy(logits, targets, reduction="none")


def _logits(
    products: Tensor, shifts: Tensor | None, anchors: Tensor, size: int, scale: float, softcap: float | None
) -> Tensor:
    logits = products[:, :size].float()
    if shifts is not None:
        logits[:, anchors] += shifts
    if scale != 1:
        logits = logits * scale
    return torch.tanh(logits / softcap) * softcap if softcap else logits


def _masked(logits: Tensor, logit_mask: Tensor, anchors: Tensor) -> Tensor:
    if len(anchors):
        bits = 1 << torch.arange(len(anchors), device=logit_mask.device)
        logits[:, anchors] = logits[:, anchors].masked_fill(logit_mask[:, None] & bits > 0, -torch.inf)
    return logits


class _Chunked(torch.autograd.Function):
    """This runs the head over chunks of rows. The weights are cast once, and their gradient is summed in one buffer.

    Checkpointing each chunk would instead write, cast and add a gradient of the weights' size for every one.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, shifts: Any, logprobs: Any, rows: int) -> Tensor:
        ctx.dtype = F.linear(hidden[:0], weight[:0]).dtype  # This is autocast's dtype, if autocast is on.
        ctx.logprobs, ctx.parts = logprobs, [slice(start, start + rows) for start in range(0, len(hidden), rows)]
        ctx.save_for_backward(hidden, weight, bias, shifts)
        hidden, weight, bias = _cast([hidden, weight, bias], ctx.dtype)
        chunks = []
        for part in ctx.parts:
            own = None if shifts is None else shifts[part].detach()
            chunks.append(logprobs(F.linear(hidden[part], weight, bias), own, part))
        return torch.cat(chunks)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *linears, shifts = ctx.saved_tensors
        hidden, weight, bias = inputs = _cast(linears, ctx.dtype)
        of_hidden, of_weight, of_bias, of_shifts = gradients = [
            torch.zeros_like(value) if wanted else None
            for value, wanted in zip([*inputs, shifts], ctx.needs_input_grad, strict=False)
        ]
        for part in ctx.parts:
            products = F.linear(hidden[part], weight, bias).requires_grad_()
            own = None if shifts is None else shifts[part].detach().requires_grad_()
            with torch.enable_grad():
                # The masks are written in place, which a leaf forbids, so fp32 products need a copy.
                values = ctx.logprobs(products.clone() if ctx.dtype == torch.float32 else products, own, part)
            leaves = [products] if own is None else [products, own]
            of_products, *of_own = torch.autograd.grad(values, leaves, upstream[part])
            if of_hidden is not None:
                of_hidden[part] = of_products @ weight
            if of_weight is not None:
                of_weight.addmm_(of_products.T, hidden[part])
            if of_bias is not None:
                of_bias += of_products.sum(0)
            if of_shifts is not None:
                of_shifts[part] = of_own[0]
        return *gradients, None, None


def _cast(tensors: list[Any], dtype: torch.dtype) -> list[Any]:
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]
