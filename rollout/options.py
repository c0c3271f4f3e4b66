"""These are the generation options of `ask`, `chat` and `eval`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from hybridlink.config.backend import BackendName, VllmSettings, default_backend
from hybridlink.config.generation import EngineSettings, Rules, Sampling
from hybridlink.config.loader import Settings
from rollout.teams.roster import TeamOptions
from tools.settings import ToolNames, ToolSettings


class Generation(TeamOptions, ToolSettings, Sampling, Rules):
    """The options are flat, so that the flags are `--temperature` and `--budget`."""

    seed: int = 0
    """The sampling seed. The same seed gives the same episode, whatever else is in the batch."""
    system_prompt: str | None = None
    """A system prompt to use in place of the checkpoint's."""
    tools: ToolNames | None = None
    """Tool names with commas between, or `none`; default: the checkpoint's, and the plug-ins."""
    device: str | None = None
    """A torch device, such as `cuda:1`; default: the first GPU, or the CPU."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """`float32` or `bfloat16`; default: bfloat16 on a GPU and float32 on a CPU."""
    engine: EngineSettings = EngineSettings()
    """Batch and KV cache sizes, which change speed and memory only."""

    @property
    def sampling(self) -> Sampling:
        return Sampling(**self._part(Sampling))

    @property
    def rules(self) -> Rules:
        return Rules(**self._part(Rules))

    def _part(self, kind: type[Settings]) -> dict:
        return {name: getattr(self, name) for name in kind.model_fields}


class BackendOptions(Settings):
    """Some commands offer this choice of back end."""

    backend: BackendName = Field(default_factory=default_backend)
    """What runs the model: `hf`, `vllm_native`, or the slower `vllm` (text in vLLM, latent steps in transformers).
    By default `vllm_native` on a GPU with vLLM installed, and otherwise `hf`."""
    vllm: VllmSettings = VllmSettings()
    """The settings of the two vLLM back ends."""

    @model_validator(mode="after")
    def _vllm_is_chosen(self) -> Self:
        if self.vllm != VllmSettings() and self.backend == "hf":
            raise ValueError("the --vllm options need --backend vllm_native or vllm")
        return self
