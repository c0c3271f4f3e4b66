"""The HybridLink: turns a hidden state into the next input embedding."""

from torch import Tensor, nn
from torch.nn import functional as F


class HybridLink(nn.Module):
    """`LN(h + W2 GELU(W1 LN(h)))`, with the parameter names of the published checkpoints.

    `scale` starts the last norm at the size of the embeddings; the original starts it at 1, far above them.
    """

    def __init__(self, width: int, scale: float = 1.0) -> None:
        super().__init__()
        self.pre_ln = nn.LayerNorm(width)
        self.proj1 = nn.Linear(width, width)
        self.proj2 = nn.Linear(width, width)
        self.post_ln = nn.LayerNorm(width)
        nn.init.constant_(self.post_ln.weight, scale)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.proj1.weight.dtype)
        return self.post_ln(hidden + self.proj2(F.gelu(self.proj1(self.pre_ln(hidden)))))
