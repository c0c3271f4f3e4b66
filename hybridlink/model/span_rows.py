"""An export that is loaded as a plain model must never open a latent span, which nothing could run.

vLLM and llama.cpp ignore `suppress_tokens`, so this is also settled in the weights. The LM head's rows for `<latent>`,
`</latent>` and any untrained anchor become the mean of the other rows. Their logit is then the mean logit, which is
never the largest, and at any temperature their probability is at most one over the vocabulary's size. The true rows
are stored with the link, and whatever loads the link puts them back. Exports ship this file, so it imports only torch
and safetensors.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

PREFIX = "span_rows."  # The tensors' names in the link's file start with this.


class SpanRows(NamedTuple):
    ids: Tensor  # [anchors]
    rows: Tensor  # [anchors, hidden]
    stand_in: Tensor  # [hidden]

    @classmethod
    def hide(cls, head: Tensor, ids: list[int], vocabulary: int) -> "SpanRows":
        """Replace the rows `ids` of `head` [rows, hidden], of which the first `vocabulary` are tokens."""
        head, index = head.data, torch.tensor(ids)
        total = head[:vocabulary].sum(0, dtype=torch.float32) - head[index].sum(0, dtype=torch.float32)
        hidden = cls(index, head[index], (total / (vocabulary - len(ids))).to(head.dtype))
        head[index] = hidden.stand_in
        return hidden

    @classmethod
    def read(cls, link_file: Path) -> "SpanRows | None":
        """Return None for a checkpoint that is no export, or that has no such file."""
        if not link_file.exists():
            return None
        with safe_open(link_file, "pt") as file:
            names = [PREFIX + name for name in cls._fields]
            return cls(*map(file.get_tensor, names)) if {*names} <= {*file.keys()} else None

    def tensors(self) -> dict[str, Tensor]:
        return {PREFIX + name: tensor for name, tensor in self._asdict().items()}

    def restore(self, head: Tensor) -> None:
        head.data[self.ids] = self.rows.to(head)

    def restored(self, stored: Tensor) -> Tensor:
        """Take any tensor as the export stores it. If it is the LM head, return a copy with the true rows."""
        fits = stored.shape[1:] == self.stand_in.shape and len(stored) > self.ids.max()
        if fits and torch.equal(stored[self.ids[0]].cpu(), self.stand_in):
            self.restore(stored := stored.clone())
        return stored
