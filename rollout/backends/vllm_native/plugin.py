"""What the native back end registers with vLLM: a model that takes latent vectors, and a logits processor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import ModelRegistry
from vllm.model_executor.models.config import MODELS_CONFIG_MAP
from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from hybridlink.errors import InputError

REQUEST_KEY = "hybridlink_request"
_BASE, _DIGITS = 128, 4  # of a position that travels beside its hidden state; bf16 holds such a digit exactly

# From each row's request, last computed position and hidden state there, to the id that follows.
Choose = Callable[[list[str], list[int], Tensor], list[int]]


def register_model(architecture: str) -> str:
    """Register vLLM's own class for `architecture`, with our two ends, under a name that is returned."""
    # vLLM adjusts its settings for the architectures in that map by their name, which ours would not have.
    if architecture not in ModelRegistry.models or architecture in MODELS_CONFIG_MAP:
        raise InputError(f"the vllm_native back end cannot run {architecture}; use vllm or hf")
    stock: Any = ModelRegistry.models[architecture].load_model_cls()

    class Hybrid(stock):
        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            self.embed: Callable[[Tensor], Tensor] = self.embed_tokens  # replaced by one that knows latent ids

        def embed_tokens(self, ids: Tensor) -> Tensor:
            return super().embed_input_ids(ids)

        def token_logits(self, hidden: Tensor) -> Tensor:
            return super().compute_logits(hidden)

        def embed_input_ids(self, input_ids: Tensor) -> Tensor:
            return self.embed(input_ids)

        def forward(
            self, input_ids: Tensor | None, positions: Tensor, intermediate_tensors: Any = None, **rest: Any
        ) -> Tensor:
            """Each hidden state with its position, which tells the end of a prompt from the end of a chunk of it."""
            hidden = super().forward(input_ids, positions, intermediate_tensors, **rest)
            digits = positions[:, None] // _places(positions.device) % _BASE
            return torch.cat([hidden, digits.to(hidden.dtype)], dim=1)

        def compute_logits(self, hidden_states: Tensor) -> Tensor:
            """The logits processor gets the states themselves, and applies the head where a row needs it."""
            return hidden_states

    name = Hybrid.__name__ = Hybrid.__qualname__ = f"HybridLink{architecture}"
    if name not in ModelRegistry.models:
        ModelRegistry.register_model(name, Hybrid)
    return name


def processor_for(choose: Choose) -> type:
    """A logits processor that makes vLLM's greedy sampler pick the ids that `choose` gives."""

    class Chooser(LogitsProcessor):
        def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
            self._requests: dict[int, str] = {}  # by row

        def is_argmax_invariant(self) -> bool:
            return False

        def update_state(self, batch_update: Any) -> None:
            process_dict_updates(self._requests, batch_update, lambda params, *_: params.extra_args[REQUEST_KEY])

        def apply(self, logits: Tensor) -> Tensor:
            positions = (logits[:, -_DIGITS:].long() * _places(logits.device)).sum(1).tolist()
            ids = choose([self._requests[row] for row in range(len(logits))], positions, logits[:, :-_DIGITS])
            scores = torch.zeros(len(ids), max(ids) + 1, dtype=torch.float32, device=logits.device)
            return scores.scatter_(1, torch.tensor(ids, device=logits.device)[:, None], 1)

    return Chooser


def _places(device: torch.device) -> Tensor:
    return _BASE ** torch.arange(_DIGITS, device=device)
