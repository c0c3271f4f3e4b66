"""The paper's link regresses the next input embedding. Exports ship this file, so it imports only torch."""

import functools
import random

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@functools.cache
def offset_signs(count: int, width: int) -> Tensor:
    """Return signs [count, width], which mark a token's offset in its chunk. The first row is all 1."""
    rng = random.Random(0)
    signs = [[1.0 if offset == 0 or rng.random() < 0.5 else -1.0 for _ in range(width)] for offset in range(count)]
    with torch.inference_mode(False):  # Training shares the result.
        return torch.tensor(signs, device="cpu")


class LatentDecoder(nn.Linear):
    """For each offset in a dense thought's chunk, the decoder gives a state from which the LM head reads that token."""

    def __init__(self, width: int, tokens: int) -> None:
        super().__init__(width, tokens * width)
        self.weight.data.copy_(torch.diag_embed(offset_signs(tokens, width)).flatten(0, 1))  # This undoes the signs.
        nn.init.zeros_(self.bias)

    def forward(self, latents: Tensor) -> Tensor:
        width = self.in_features
        states = super().forward(F.layer_norm(latents.to(self.weight.dtype), (width,)))
        return states.unflatten(-1, (self.out_features // width, width))


class HybridLink(nn.Module):
    """The link computes `LN(h + W2 GELU(W1 LN(h)))`, and has the parameter names of the published checkpoints.

    `scale` starts the last norm at the size of the embeddings; the original starts it at 1, far above them.
    """

    def __init__(self, width: int, scale: float = 1.0, tokens_per_thought: int = 1) -> None:
        super().__init__()
        self.pre_ln = nn.LayerNorm(width)
        self.proj1 = nn.Linear(width, width)
        self.proj2 = nn.Linear(width, width)
        self.post_ln = nn.LayerNorm(width)
        nn.init.constant_(self.post_ln.weight, scale)
        self.reader = LatentDecoder(width, tokens_per_thought) if tokens_per_thought > 1 else None

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.proj1.weight.dtype)
        return self.post_ln(hidden + self.proj2(F.gelu(self.proj1(self.pre_ln(hidden)))))

    @property
    def is_pause(self) -> bool:
        """A link that gives the same vector for every state is a pause token, on any back end."""
        return not self.post_ln.weight.any()

    def train_as_pause(self, start: Tensor) -> None:
        """Make the link a pause token that begins as `start`, unless it is one, and freeze all but that vector."""
        if not self.is_pause:
            self.post_ln.weight.data.zero_()
            self.post_ln.bias.data.copy_(start)
        self.requires_grad_(False)
        self.post_ln.bias.requires_grad_(True)
