"""Methods that vLLM mixes into its workers (`worker_extension_cls`), to take weights bucket by bucket."""

from typing import Any

from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload


class WeightReceiver:
    model_runner: Any
    vllm_config: Any

    def start_receiving(self) -> None:
        """Kernels keep weights in layouts of their own; this lets layers take the checkpoint's layout again."""
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.model_runner.get_model())

    def receive(self, weights: list[tuple[str, Tensor]]) -> None:
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.get_model().load_weights(weights)

    def finish_receiving(self) -> None:
        model, config = self.model_runner.get_model(), self.vllm_config.model_config
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(model, config)
            # A tied head is sent no weights of its own, so a kernel that packs them would keep its old copy.
            if getattr(config.hf_config, "tie_word_embeddings", False):
                for head in (module for module in model.modules() if isinstance(module, ParallelLMHead)):
                    head.quant_method.process_weights_after_loading(head)
