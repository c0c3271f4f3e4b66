"""The back end `vllm` generates text on unpatched vLLM, beside an HF model that takes the latent steps.

Each stretch of text is one request, whose prompt has a latent id for each vector.
"""

from pathlib import Path

from hybridlink.config.backend import VllmSettings
from hybridlink.model.hybrid import HybridModel
from rollout.backends.vllm.host import VllmHost, require_vllm
from rollout.backends.vllm.launch import Launch
from rollout.engine.sequence import Mode, Sequence


class SplitVllm(VllmHost):
    modes = (Mode.TEXT,)

    def __init__(
        self, model: HybridModel, folder: Path, settings: VllmSettings, max_context: int | None, sleeps: bool = False
    ) -> None:
        require_vllm("vllm")
        self.context = min(model.max_context, max_context or model.max_context)
        self._thinking: set[Sequence] = set()  # These sequences have gone to the HF model.
        weights = sum(weight.nbytes for weight in model.backbone.parameters()) // settings.tensor_parallel
        dtype, context = model.head.weight.dtype, max_context and self.context
        launch = Launch(folder, settings, model.device, dtype, context, sleeps, weights_beside_hf=weights)
        super().__init__(launch, model.renderer)

    def step(self, ready: list[Sequence]) -> None:
        """While the HF model has work, this does not wait for vLLM's pass."""
        self._thinking = {sequence for sequence in self._thinking if sequence.mode is Mode.LATENT}
        self._step(ready, wait=not self._thinking)
        self._thinking.update(sequence for sequence in ready if sequence.mode is Mode.LATENT)

    def cancel(self, sequence: Sequence) -> None:
        self._thinking.discard(sequence)
        super().cancel(sequence)
