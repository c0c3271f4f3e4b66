"""The back end `vllm_native` runs both text and latent steps in vLLM's batch, on one copy of the weights.

A request lasts from one tool call to the next, through any number of spans.
"""

from pathlib import Path

from torch import Tensor

from hybridlink.config.backend import VllmSettings
from hybridlink.config.generation import EngineSettings
from hybridlink.errors import InputError
from hybridlink.model.backbone import context_length
from hybridlink.model.checkpoint import load_description, load_link, read_agent_config, stored_stops
from hybridlink.model.devices import pick_device, pick_dtype
from hybridlink.model.renderer import Renderer
from rollout.backends.vllm.host import VllmHost, require_vllm
from rollout.backends.vllm.launch import Launch
from rollout.backends.vllm_native.hosted_model import HostedModel
from rollout.engine.sequence import Mode


class NativeVllm(VllmHost):
    modes = (Mode.TEXT, Mode.LATENT)

    def __init__(
        self,
        folder: Path,
        settings: VllmSettings,
        engine: EngineSettings,
        max_context: int | None,
        sleeps: bool = False,
        dtype: str | None = None,
    ) -> None:
        require_vllm("vllm_native")
        agent_config, (config, tokenizer) = read_agent_config(folder), load_description(folder)
        if not config.architectures:
            raise InputError(f"{folder / 'config.json'}: vLLM needs it to name its `architectures`")
        device, width = pick_device(None), config.get_text_config().hidden_size
        precision, renderer = pick_dtype(device, dtype), Renderer(tokenizer, stored_stops(folder, config))
        link = load_link(folder, tokenizer, width, agent_config).to(device, precision) if agent_config else None
        self.context = min(context_length(config), max_context or context_length(config))
        self.model = HostedModel(self._embed, self._logits, device, precision, config, renderer, link, agent_config)
        launch = Launch(folder, settings, device, precision, max_context and self.context, sleeps, engine)
        super().__init__(launch, renderer, link, thinks=bool(agent_config and not agent_config.text_only))

    def _embed(self, ids: Tensor) -> Tensor:
        return self.core.call("embed_tokens", self.core.portable(ids)).to(ids.device)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.core.call("token_logits", self.core.portable(hidden)).to(hidden.device)
