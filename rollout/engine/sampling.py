"""These functions choose the next token for many sequences at once, each with its own settings, on every back end.

They have static shapes and read no tensor on the host, so they can be part of a CUDA graph. A token's random numbers
are a hash of its sequence's seed and its position. So it depends neither on its batch, nor on whether that position
was computed before and thrown away, as happens after a rejected draft.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from hybridlink.config.generation import Sampling

BLOCK = 512  # Reductions over the vocabulary go block by block, since a single long one leaves most of a GPU idle.
_STRIDE = 1 << 16  # One position may use this many random numbers.
_LARGEST = 1e30  # A distribution of fp32 logits no longer changes with a larger factor.
_FEW_CANDIDATES = 128


@dataclass(frozen=True)
class Distribution:
    """Each row's token is drawn from this distribution. The vocabulary is padded to whole blocks."""

    scaled: Tensor  # [rows, vocabulary]: logits after temperature and filters, with the best at 0
    block_maxima: Tensor  # [rows, blocks]
    weights: Tensor  # [rows, blocks, BLOCK]: unnormalised probabilities
    block_weights: Tensor  # [rows, blocks]
    log_total: Tensor  # [rows]

    def logprob(self, tokens: Tensor) -> Tensor:
        return self.scaled.gather(1, tokens[:, None]).squeeze(1) - self.log_total

    def argmax(self) -> Tensor:
        block = self.block_maxima.argmax(-1)
        columns = (block[:, None] * BLOCK + torch.arange(BLOCK, device=block.device)).clamp(max=self.scaled.size(1) - 1)
        return self._token(block, self.scaled.gather(1, columns).argmax(-1))

    def draw(self, seeds: Tensor, positions: Tensor) -> Tensor:
        """Draw a block and then a token in it, each by the Gumbel-max trick.

        One draw against the cumulative sum would do too, but there rounding moves every token's boundary, so that
        another batch or device would change the token far more often.
        """
        blocks = self.block_weights.size(1)
        noise = -uniform(seeds, positions, 1 + blocks + BLOCK).log()  # Column 0 belongs to the `sampled` exit rule.
        block = (self.block_weights / noise[:, 1:-BLOCK]).argmax(-1)
        weights = self.weights.gather(1, block[:, None, None].expand(-1, 1, BLOCK))[:, 0]
        return self._token(block, (weights / noise[:, -BLOCK:]).argmax(-1))

    def _token(self, block: Tensor, offset: Tensor) -> Tensor:
        """A row of NaNs still gets a valid id, because the next pass may embed it before the host has seen the NaN."""
        return (block * BLOCK + offset).clamp(max=self.scaled.size(1) - 1)


def distribution(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, candidates: int) -> Distribution:
    """Apply temperature, then top-k, then top-p, each given as [rows], to fp32 `logits` [rows, vocabulary].

    A `top_k` of 0 and a `top_p` of 1 filter nothing. `candidates` is at least the largest `candidates_for` of the rows.
    """
    vocabulary = logits.size(1)
    blocks = F.pad(logits, (0, -vocabulary % BLOCK), value=-torch.inf).unflatten(1, (-1, BLOCK))
    block_maxima = blocks.amax(-1)
    blocks = blocks.sub_(block_maxima.amax(-1)[:, None, None]).div_(temperature[:, None, None].float())
    if candidates:
        least = _least_kept(blocks.flatten(1)[:, :vocabulary], top_k[:, None], top_p[:, None], candidates)
        blocks = blocks.masked_fill_(blocks < least[..., None], -torch.inf)
    weights = blocks.exp()
    block_weights = weights.sum(-1)
    scaled = blocks.flatten(1)[:, :vocabulary]
    return Distribution(scaled, block_maxima, weights, block_weights, block_weights.sum(-1).log())


def candidates_for(sampling: Sampling, vocabulary: int) -> int:
    """Return how many of the likeliest tokens the filters must rank. It takes three values, so few graphs serve all."""
    if not sampling.temperature or (not sampling.top_k and sampling.top_p == 1):
        return 0
    return min(_FEW_CANDIDATES, vocabulary) if 0 < sampling.top_k <= _FEW_CANDIDATES else vocabulary


def clamp_factor(value: float) -> float:
    return min(max(value, 1 / _LARGEST), _LARGEST)


def penalise(logits: Tensor, seen: Tensor, penalty: Tensor) -> Tensor:
    """Apply the repetition `penalty` [rows] to the `logits` [rows, tokens] of the tokens that are `seen`."""
    return torch.where(seen, torch.where(logits > 0, logits / penalty[:, None], logits * penalty[:, None]), logits)


def uniform(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    """Return [rows, count] numbers in (0, 1), by SplitMix64. The constants are its own, as signed integers."""
    counters = positions[:, None] * _STRIDE + torch.arange(count, device=seeds.device)
    bits = seeds[:, None] + counters * -0x61C8864680B583EB
    bits = (bits ^ _shift(bits, 30)) * -0x40A7B892E31B1A47
    bits = (bits ^ _shift(bits, 27)) * -0x6B2FB644ECCEEE15
    return (_shift(bits ^ _shift(bits, 31), 12).double() + 0.5) / (1 << 52)


def _shift(bits: Tensor, by: int) -> Tensor:
    return bits >> by & (1 << 64 - by) - 1  # The mask clears the sign bits that torch's shift brings in.


def _least_kept(scaled: Tensor, top_k: Tensor, top_p: Tensor, candidates: int) -> Tensor:
    """Return the least logit [rows, 1] that top-k and then top-p let through. The best token always passes."""
    ranked = scaled.sort(descending=True).values if candidates == scaled.size(1) else scaled.topk(candidates).values
    within = (torch.arange(candidates, device=scaled.device) < top_k) | (top_k == 0)
    probabilities = ranked.masked_fill(~within, -torch.inf).softmax(-1)
    kept = within & ((probabilities.cumsum(-1) - probabilities < top_p.float()) | (top_p == 1))
    least = ranked.gather(1, (kept.sum(-1, keepdim=True) - 1).clamp(min=0))
    return least.masked_fill((top_k == 0) & (top_p == 1), -torch.inf)
