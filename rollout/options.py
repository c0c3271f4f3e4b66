"""The generation options of `ask`, `chat` and `eval`."""

import argparse
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, model_validator
from pydantic.fields import FieldInfo

from hybridlink.config.backend import BackendName, VllmSettings, check_backend
from hybridlink.config.generation import EngineSettings, Rules, Sampling
from hybridlink.config.loader import Settings, load_config
from hybridlink.data.toolbox import build_tools
from hybridlink.utils.console import log
from rollout.teams.roster import TeamOptions
from tools.base import Tool
from tools.settings import ToolSettings, split_names


class Generation(TeamOptions, ToolSettings, Sampling, Rules):
    """Flat, so that the flags are `--temperature` and `--budget`."""

    seed: int = 0
    system_prompt: str | None = None
    tools: str | None = None  # names with commas between, or `none`; default: the checkpoint's, and the plug-ins
    device: str | None = None
    dtype: Literal["float32", "bfloat16"] | None = None
    engine: EngineSettings = EngineSettings()

    @property
    def sampling(self) -> Sampling:
        return Sampling(**self._part(Sampling))

    @property
    def rules(self) -> Rules:
        return Rules(**self._part(Rules))

    def build_tools(self, trained_with: tuple[str, ...]) -> list[Tool]:
        names = trained_with if self.tools is None else split_names(self.tools)
        tools = build_tools(names, self, all_plugins=self.tools is None)
        if self.system_prompt is None and (new := [tool.name for tool in tools if tool.name not in trained_with]):
            log.warning("The model was not trained with %s; describe it in --system-prompt.", ", ".join(new))
        return tools

    def _part(self, kind: type[Settings]) -> dict:
        return {name: getattr(self, name) for name in kind.model_fields}


class BackendOptions(Settings):
    """Which engine speaks, where a command offers the choice."""

    backend: BackendName = "hf"
    vllm: VllmSettings = VllmSettings()

    @model_validator(mode="after")
    def _vllm_is_chosen(self) -> Self:
        if self.vllm != VllmSettings() and self.backend == "hf":
            raise ValueError("the --vllm options need --backend vllm")
        check_backend(self.backend, self.vllm)
        return self


G = TypeVar("G", bound=Generation)


def parse_with_generation(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, Generation]:
    return parse_with(Generation, parser, argv)


def parse_with(schema: type[G], parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, G]:
    """Add an option for every key of `schema`, such as `--top-p` and `--span.max-steps`, and parse."""
    group = parser.add_argument_group("generation")
    keys: dict[str, FieldInfo] = {}
    for name, field in schema.model_fields.items():
        nested = field.default.__class__ if isinstance(field.default, BaseModel) else None
        keys |= {f"{name}.{key}": inner for key, inner in nested.model_fields.items()} if nested else {name: field}
    for key, field in keys.items():
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if field.annotation is bool else {}
        default = "the checkpoint's" if key.startswith("span.") else field.get_default(call_default_factory=True)
        flag = f"--{key.replace('_', '-')}"
        group.add_argument(flag, dest=key, metavar="X", help=f"default: {default}", **switch)
    args = parser.parse_args(argv)
    given = [f"--{key}={getattr(args, key)}" for key in keys if getattr(args, key) is not None]
    return args, load_config(schema, None, given)
