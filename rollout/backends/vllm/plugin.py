"""What vLLM's workers load: a model loader that extends vLLM's own class for the architecture to embed latent ids."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import get_model_cls, initialize_model

from rollout.backends.vllm.runners import LatentState
from rollout.backends.vllm.step import to_device


class LatentTable:
    """The vectors of the prompts' latent ids. They stay in main memory, as only a prefill reads them."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.vectors: dict[int, Tensor] = {}

    def place(self, ids: np.ndarray, embeddings: Tensor) -> None:
        """Overwrite the embeddings of the latent ones among `ids`."""
        if (rows := np.flatnonzero(ids >= self.first)).size:
            vectors = torch.stack([self.vectors[latent_id] for latent_id in ids[rows].tolist()])
            index, source = (to_device(part, embeddings.device) for part in (torch.from_numpy(rows), vectors))
            embeddings.index_copy_(0, index, source)


@register_model_loader("hybridlink")
class Loader(DefaultModelLoader):
    """A loader leaves the architecture its name, by which vLLM finds its special settings, and its kernels."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="auto"))

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        table = LatentTable(model_config.get_vocab_size())
        extended = _extend(get_model_cls(model_config), table, vllm_config.use_v2_model_runner)
        return initialize_model(vllm_config, prefix=prefix, model_class=extended, model_config=model_config)


def _extend(stock: Any, table: LatentTable, on_v2: bool) -> Any:
    class Extended(stock):
        latent_table = table
        # From hidden states to what the sampler gets. It is set once vLLM has warmed up on real logits.
        read_out: Callable[[Tensor], Tensor] | None = None

        @staticmethod
        def get_model_state_cls() -> type[LatentState]:
            return LatentState

        def embed_input_ids(self, input_ids: Tensor, *arguments: Any, **named: Any) -> Tensor:
            tokens = input_ids.masked_fill(input_ids >= table.first, 0)
            embeddings = super().embed_input_ids(tokens, *arguments, **named)
            if not on_v2:
                table.place(input_ids.cpu().numpy(), embeddings)
            return embeddings

        def token_logits(self, hidden: Tensor) -> Tensor:
            return super().compute_logits(hidden)

        def compute_logits(self, hidden_states: Tensor) -> Tensor:
            return (self.read_out or self.token_logits)(hidden_states)

    Extended.__name__ = stock.__name__
    return Extended
