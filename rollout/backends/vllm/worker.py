"""vLLM mixes these methods into its workers (`worker_extension_cls`), and the back end calls them on every rank."""

import copy
import math
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from hybridlink.model.agent_config import Link
from rollout.backends.vllm.plugin import Loader  # The import registers it, before a worker loads its model.
from rollout.backends.vllm.protocol import Vocabulary
from rollout.backends.vllm.step import DeviceStep


class Extension:
    device: torch.device
    model_runner: Any
    rank: int
    vllm_config: Any

    def take_over_sampling(self, vocabulary: Vocabulary, link: Link | None, fast: bool = True) -> None:
        """Only a `fast` step is compiled. Its memory lies outside the pools that vLLM discards when it sleeps."""
        config, model = self.vllm_config.model_config, self.model_runner.get_model()
        link = link and link.to(self.device, config.dtype).requires_grad_(False)
        like = torch.empty(0, config.get_hidden_size(), dtype=config.dtype, device=self.device)
        slots = self.vllm_config.scheduler_config.max_num_seqs
        self.hybrid_step = DeviceStep(model, link, vocabulary, slots, like, captures=fast and not config.enforce_eager)
        self.model_runner.sampler.take_over(model, self.hybrid_step)

    @torch.inference_mode()
    def allow_tokens(self, request_ids: list[str], bits: np.ndarray) -> None:
        self.hybrid_step.allow([self.model_runner.req_states.req_id_to_index[name] for name in request_ids], bits)

    @torch.inference_mode()
    def embed_tokens(self, ids: Tensor) -> Tensor | None:
        return self._reply(self.model_runner.get_model().embed_input_ids(ids.to(self.device)))

    @torch.inference_mode()
    def token_logits(self, hidden: Tensor) -> Tensor | None:
        return self._reply(self.model_runner.get_model().token_logits(hidden.to(self.device)))

    def _reply(self, result: Tensor) -> Tensor | None:
        """A result that has to leave this process goes through main memory, and from one rank."""
        if self.vllm_config.parallel_config.world_size == 1:
            return result
        return result.cpu() if self.rank == 0 else None

    def add_latents(self, ids: list[int], raw: np.ndarray) -> None:
        vectors = torch.tensor(raw).view(self.vllm_config.model_config.dtype)
        self.model_runner.get_model().latent_table.vectors.update(zip(ids, vectors, strict=True))

    def retain_latents(self, ids: set[int]) -> None:
        table = self.model_runner.get_model().latent_table
        table.vectors = {latent_id: table.vectors[latent_id].clone() for latent_id in ids}  # A view holds its batch.

    def reset_latents(self) -> None:
        self.retain_latents(set())
        self.hybrid_step.reset()

    def load_link(self, weights: dict[str, Tensor]) -> None:
        assert self.hybrid_step.link
        self.hybrid_step.link.load_state_dict(weights, strict=False)  # Its buffers came with the module.

    def free_step(self) -> None:
        self.hybrid_step.free()
        torch.cuda.empty_cache()

    def try_handle(self, handle: bytes) -> str | None:
        """Return the reason if the first rank cannot read the sender's `arange` through its handle."""
        if self.rank > 0:
            return None
        try:
            probe = pickle.loads(handle).cpu()
        except Exception as error:
            return repr(error)
        return None if torch.equal(probe, torch.arange(len(probe))) else "a test tensor arrived with other values"

    def receive(self, method: str, shapes: dict[str, torch.Size], dtype: torch.dtype, flat: Tensor | bytes) -> None:
        """The first rank is on the sender's GPU. It opens the handle, and passes the tensors on to the others."""
        sizes = [math.prod(shape) for shape in shapes.values()]
        if isinstance(flat, bytes):
            own = torch.empty(sum(sizes), dtype=dtype, device=self.device)
            if self.rank == 0:
                own.copy_(pickle.loads(flat))
                own[:1].cpu()  # This waits for the copy, as the sender frees its tensor when the call returns.
            get_tp_group().broadcast(own)
        else:
            own = flat.to(self.device)
        parts = zip(shapes.items(), own.split(sizes), strict=True)
        getattr(self, method)({name: part.view(shape) for (name, shape), part in parts})

    def start_reloading(self) -> None:
        """Kernels keep weights in layouts of their own; this lets layers take the checkpoint's layout again."""
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.model_runner.get_model())

    def reload(self, weights: dict[str, Tensor]) -> None:
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.get_model().load_weights(weights.items())

    def reload_checkpoint(self, folder: str) -> None:
        config, model = copy.copy(self.vllm_config.model_config), self.model_runner.get_model()
        config.model = folder
        with set_current_vllm_config(self.vllm_config):
            model.load_weights(Loader(self.vllm_config.load_config).get_all_weights(config, model))

    def finish_reloading(self) -> None:
        model, config = self.model_runner.get_model(), self.vllm_config.model_config
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(model, config)
            # A tied head is sent no weights of its own, so a kernel that packs them would keep its old copy.
            if getattr(config.hf_config, "tie_word_embeddings", False):
                for head in (module for module in model.modules() if isinstance(module, ParallelLMHead)):
                    head.quant_method.process_weights_after_loading(head)
