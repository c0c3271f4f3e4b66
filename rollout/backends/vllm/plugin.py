"""vLLM's workers use this model loader, which extends vLLM's own class for the architecture to embed latent ids."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import get_model_cls, initialize_model

from hybridlink.model.checkpoint import LINK_FILE
from hybridlink.model.devices import upload
from hybridlink.model.span_rows import SpanRows
from rollout.backends.vllm.runner import LatentState


class LatentTable:
    """This table holds the vectors of the prompts' latent ids. Only a prefill reads them, so they stay on the host."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.vectors: dict[int, Tensor] = {}

    def place(self, ids: np.ndarray, embeddings: Tensor) -> None:
        """Overwrite those of `embeddings` [positions, hidden] whose `ids` [positions] are latent ids."""
        if (rows := np.flatnonzero(ids >= self.first)).size:
            vectors = torch.stack([self.vectors[latent_id] for latent_id in ids[rows].tolist()])
            index, source = (upload(part, embeddings.device) for part in (rows, vectors))
            embeddings.index_copy_(0, index, source)


@register_model_loader("hybridlink")
class Loader(DefaultModelLoader):
    """Unlike a registered model, a loader keeps the architecture's name, by which vLLM picks settings and kernels."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="auto"))

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        """An export's LM head gets back the rows that open and close a span."""
        rows = SpanRows.read(Path(model_config.model, LINK_FILE))
        for name, weight in super().get_all_weights(model_config, model):
            yield name, rows.restored(weight) if rows else weight

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        table = LatentTable(model_config.get_vocab_size())
        extended = _extend(get_model_cls(model_config), table)
        return initialize_model(vllm_config, prefix=prefix, model_class=extended, model_config=model_config)


def _extend(stock: Any, table: LatentTable) -> Any:
    class Extended(stock):
        latent_table = table
        # It turns hidden states into the sampler's input, and is set once vLLM has warmed up on real logits.
        read_out: Callable[[Tensor], Tensor] | None = None

        @staticmethod
        def get_model_state_cls() -> type[LatentState]:
            return LatentState

        def embed_input_ids(self, input_ids: Tensor, *arguments: Any, **named: Any) -> Tensor:
            tokens = input_ids.masked_fill(input_ids >= table.first, 0)
            return super().embed_input_ids(tokens, *arguments, **named)

        def token_logits(self, hidden: Tensor) -> Tensor:
            return super().compute_logits(hidden)

        def compute_logits(self, hidden_states: Tensor) -> Tensor:
            return (self.read_out or self.token_logits)(hidden_states)

    Extended.__name__ = stock.__name__
    return Extended
