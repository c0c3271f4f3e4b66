"""The LM head is applied only where a token is wanted."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hybridlink.markup import ANCHORS
from hybridlink.model.prepacked import linear
from hybridlink.model.renderer import Renderer

CHUNK_LOGITS = 1 << 25  # Training holds this many fp32 logits at once, which is 128 MiB.
GPU_CHUNK_LOGITS = 1 << 28  # This is 1 GiB. With fewer rows, a GPU would wait for the weights.
# This maps the log-probs of some rows, and the slice of those rows, to their part of a summed loss.
RowLoss = Callable[[Tensor, slice], Tensor]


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
        self.maskable: Tensor
        ids = maskable_ids(renderer.anchors, renderer.stop_ids)
        self.register_buffer("maskable", torch.tensor(ids, device=self.weight.device).long(), persistent=False)
        self.target_logprobs = target_logprobs  # `compile_model` puts the compiled function here.

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.weight.dtype)
        products = linear(hidden, self.weight, self.bias)
        return _logits(products, self._shifts(hidden), self.maskable, self.size, self.scale, self.softcap)

    def _shifts(self, hidden: Tensor) -> Tensor | None:
        return None if self.anchor_shift is None else F.linear(hidden.float(), self.anchor_shift.float())

    def mask_logits(self, logits: Tensor, logit_mask: Tensor) -> Tensor:
        """Rule out, in place, the tokens that each row's bit set names."""
        return masked(logits, logit_mask, self.maskable)

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor,
        logit_mask: Tensor,
        temperature: float = 1.0,
        weights: Tensor | None = None,
        loss: RowLoss | None = None,
    ) -> Tensor:
        """Return the log-prob of each of `targets`, [rows] or [rows, n], their sum under `weights`, or their `loss`.

        Long inputs go in chunks of rows. The backward pass computes their logits again, unless `weights` or `loss`
        give each chunk's gradient at once.
        """
        loss = loss if weights is None else _weighted_sum(weights)
        hidden = hidden.to(self.weight.dtype)
        settings = (self.maskable, self.size, self.scale, self.softcap, temperature)

        def logprobs(products: Tensor, shifts: Tensor | None, part: slice) -> Tensor:
            return self.target_logprobs(products, shifts, targets[part], logit_mask[part], *settings)

        rows = max(1, (CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS) // self.size)
        inputs = (hidden, self.weight, self.bias, self._shifts(hidden))
        if len(hidden) <= rows:
            values = logprobs(linear(*inputs[:3]), inputs[3], slice(None))
        elif loss and torch.is_grad_enabled():
            return _ChunkedSum.apply(*inputs, logprobs, rows, loss)
        else:
            values = _Chunked.apply(*inputs, logprobs, rows)
        return loss(values, slice(None)) if loss else values


def _weighted_sum(weights: Tensor) -> RowLoss:
    return lambda logprobs, part: (logprobs * weights[part]).sum()


def target_logprobs(
    products: Tensor,
    shifts: Tensor | None,
    targets: Tensor,
    logit_mask: Tensor,
    maskable: Tensor,
    size: int,
    scale: float,
    softcap: float | None,
    temperature: float,
) -> Tensor:
    """Compute all that follows the head's matrix product, so that it can be compiled as one kernel."""
    logits = _logits(products, shifts, maskable, size, scale, softcap)
    if temperature != 1:
        logits = logits / temperature
    logits = masked(logits, logit_mask, maskable)
    if targets.ndim == 2:
        return logits.log_softmax(-1).gather(1, targets)
    return -F.cross_entropy(logits, targets, reduction="none")


def _logits(
    products: Tensor, shifts: Tensor | None, maskable: Tensor, size: int, scale: float, softcap: float | None
) -> Tensor:
    logits = products[:, :size].float()
    if shifts is not None:
        logits[:, maskable[: len(ANCHORS)]] += shifts
    if scale != 1:
        logits = logits * scale
    return torch.tanh(logits / softcap) * softcap if softcap else logits


def maskable_ids(anchors: Sequence[int], stop_ids: Collection[int]) -> list[int]:
    """List the tokens that a logit mask can name. A model without anchors opens no span, so it needs no mask."""
    return [*anchors, *sorted(stop_ids)] if min(anchors) >= 0 else []


def masked(logits: Tensor, logit_mask: Tensor, maskable: Tensor) -> Tensor:
    """Apply `logit_mask` [rows] in place. Each anchor has a bit of it, and the stop tokens share the next bit."""
    if len(maskable):
        bits = 1 << torch.arange(len(maskable), device=logit_mask.device).clamp(max=len(ANCHORS))
        logits[:, maskable] = logits[:, maskable].masked_fill(logit_mask[:, None] & bits > 0, -torch.inf)
    return logits


class _Chunked(torch.autograd.Function):
    """This runs the head over chunks of rows, and keeps none of their logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, shifts: Any, logprobs: Any, rows: int) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, shifts)
        ctx.arguments = logprobs, rows, _product_dtype(hidden, weight)
        return _run_chunks((hidden, weight, bias, shifts), logprobs, rows, ctx.arguments[2], None, [False] * 4)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logprobs, rows, dtype = ctx.arguments
        _, gradients = _run_chunks(
            ctx.saved_tensors, logprobs, rows, dtype, _weighted_sum(upstream), ctx.needs_input_grad
        )
        return *gradients, None, None


class _ChunkedSum(torch.autograd.Function):
    """This computes a loss of the log-probs and its gradient together, so each logit is computed once."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, logprobs, rows, loss = arguments
        dtype = _product_dtype(*inputs[:2])
        sums, gradients = _run_chunks(inputs, logprobs, rows, dtype, loss, ctx.needs_input_grad)
        ctx.save_for_backward(*gradients)
        return sums.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if part is None else part * upstream for part in ctx.saved_tensors), None, None, None


def _run_chunks(
    inputs: Sequence[Any], logprobs: Any, rows: int, dtype: torch.dtype, loss: RowLoss | None, wanted: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the log-probs or each chunk's `loss`, and the `wanted` gradients of the four `inputs`.

    The weight is cast once, and its gradient is summed in one buffer. Checkpointing each chunk would instead write,
    cast and add a gradient of the weight's size for every chunk.
    """
    hidden, weight, bias = (None if part is None else part.detach().to(dtype) for part in inputs[:3])
    assert hidden is not None and weight is not None
    shifts, values = inputs[3], []
    of_hidden, of_weight, of_bias, of_shifts = gradients = [
        torch.zeros_like(part) if part is not None and needed else None
        for part, needed in zip((hidden, weight, bias, shifts), wanted, strict=False)
    ]
    for start in range(0, len(hidden), rows):
        part = slice(start, start + rows)
        products, own = F.linear(hidden[part], weight, bias), None if shifts is None else shifts[part].detach()
        if loss is None:
            values.append(logprobs(products, own, part))
            continue
        leaves = [leaf.requires_grad_() for leaf in (products, own) if leaf is not None]
        with torch.enable_grad():
            # The masks are written in place, which a leaf forbids, so fp32 products need a copy.
            chunk = loss(logprobs(products.clone() if dtype == torch.float32 else products, own, part), part)[None]
        of_products, *of_own = torch.autograd.grad(chunk, leaves)
        values.append(chunk.detach())
        if of_hidden is not None:
            of_hidden[part] = of_products @ weight
        if of_weight is not None:
            of_weight.addmm_(of_products.T, hidden[part])
        if of_bias is not None:
            of_bias += of_products.sum(0)
        if of_shifts is not None:
            of_shifts[part] = of_own[0]
    return torch.cat(values), gradients


def _product_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """Return autocast's dtype if autocast is on, and otherwise the inputs'."""
    return F.linear(hidden[:0], weight[:0]).dtype
