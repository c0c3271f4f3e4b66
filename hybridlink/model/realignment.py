"""LatentMAS takes these latent steps on a model without a trained link."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hybridlink.model.hybrid import HybridModel

RIDGE = 1e-5
_ROWS = 8192  # This many rows of the vocabulary are held in fp32 at once.


class Realignment:
    """The step is `h M`, scaled to the mean embedding length. `M` is the identity, or solves `W_out M = W_in`."""

    @torch.inference_mode()
    def __init__(self, model: HybridModel, solve: bool) -> None:
        width = model.head.weight.size(1)
        gram = RIDGE * torch.eye(width, dtype=torch.float64, device=model.device)
        cross, lengths = torch.zeros_like(gram), []
        for ids in torch.arange(model.renderer.size, device=model.device).split(_ROWS):
            inputs, outputs = model.embedder(ids).float(), model.head.weight[ids].float()
            lengths.append(inputs.norm(dim=1))
            if solve:
                gram += outputs.T @ outputs
                cross += outputs.T @ inputs
        self.matrix: Tensor | None = torch.linalg.solve(gram, cross).float() if solve else None
        self.length = torch.cat(lengths).mean()

    def __call__(self, hidden: Tensor) -> Tensor:
        mapped = hidden.float() if self.matrix is None else hidden.float() @ self.matrix
        return (F.normalize(mapped, dim=-1, eps=1e-6) * self.length).to(hidden.dtype)


class SoftToken:
    """The step is the mean embedding under the next token's probabilities, which resembles the model's inputs."""

    @torch.inference_mode()
    def __init__(self, model: HybridModel, temperature: float = 1.0) -> None:
        self._head, self._table = model.head, model.embedder(torch.arange(model.renderer.size, device=model.device))
        self._temperature = temperature

    def __call__(self, hidden: Tensor) -> Tensor:
        return (self._head.logits(hidden) / self._temperature).softmax(-1).to(self._table.dtype) @ self._table
