"""The generation options of `ask`, `chat` and `eval`."""

import argparse
from collections.abc import Collection
from typing import Literal, Self

from pydantic import model_validator

from hybridlink.config.backend import BackendName, VllmSettings
from hybridlink.config.flags import parse_with
from hybridlink.config.generation import EngineSettings, Rules, Sampling
from hybridlink.config.loader import Settings
from hybridlink.data.toolbox import build_tools
from hybridlink.utils.console import log
from rollout.teams.roster import TeamOptions
from tools.base import Tool
from tools.settings import ToolNames, ToolSettings


class Generation(TeamOptions, ToolSettings, Sampling, Rules):
    """Flat, so that the flags are `--temperature` and `--budget`."""

    seed: int = 0
    """Of the sampling. The same seed gives the same episode, whatever else is in the batch."""
    system_prompt: str | None = None
    """In place of the checkpoint's."""
    tools: ToolNames | None = None
    """Names with commas between, or `none`; default: the checkpoint's, and the plug-ins."""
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

    def build_tools(self, trained_with: tuple[str, ...]) -> list[Tool]:
        names = trained_with if self.tools is None else self.tools
        tools = build_tools(names, self, all_plugins=self.tools is None)
        if self.system_prompt is None and (new := [tool.name for tool in tools if tool.name not in trained_with]):
            log.warning("The model was not trained with %s; describe it in --system-prompt.", ", ".join(new))
        return tools

    def _part(self, kind: type[Settings]) -> dict:
        return {name: getattr(self, name) for name in kind.model_fields}


class BackendOptions(Settings):
    """The back end, where a command offers the choice."""

    backend: BackendName = "hf"
    """What runs the model: `hf`, `vllm` (text in vLLM, latent steps in transformers) or `vllm_native`."""
    vllm: VllmSettings = VllmSettings()
    """The settings of those two back ends."""

    @model_validator(mode="after")
    def _vllm_is_chosen(self) -> Self:
        if self.vllm != VllmSettings() and self.backend == "hf":
            raise ValueError("the --vllm options need --backend vllm")
        return self


def parse_with_generation(
    parser: argparse.ArgumentParser, argv: list[str], hidden: Collection[str] = ()
) -> tuple[argparse.Namespace, Generation]:
    return parse_with(Generation, parser, argv, hidden)
