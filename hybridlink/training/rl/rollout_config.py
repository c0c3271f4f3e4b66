"""These settings govern HybridRL's rollouts: their rules, their sources of problems, and the workers."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from hybridlink.config.backend import BackendName, RolloutVllmSettings, default_backend
from hybridlink.config.generation import EngineSettings, Rules, SpanChanges
from hybridlink.config.loader import Settings
from hybridlink.data.sources import Source
from tools.settings import EnvironmentSettings, ToolSettings


class RolloutRules(Rules):
    budget: PositiveInt = 5000
    """KV positions that an episode may generate: text tokens and latent steps."""
    count_tool_tokens: bool = True
    """Tool results count against the budget too."""
    max_context: PositiveInt | None = 16888
    """Positions of a whole episode, with its prompt."""
    max_tool_calls: NonNegativeInt = 3
    """Tool calls in an episode."""
    think_guard: bool = False
    """Mask a think tag that would not balance. In RL the format reward teaches that instead."""
    result_guard: bool = False
    """End an episode in which the model writes a tool's result itself."""


class TaskSource(Source):
    """A source of problems may have rules that differ from the run's."""

    budget: PositiveInt | None = None
    """This replaces `rules.budget` for these problems."""
    max_tool_calls: NonNegativeInt | None = None
    """This replaces `rules.max_tool_calls` for these problems."""
    density: PositiveInt | None = None
    """This replaces `rules.density` for these problems."""
    span: SpanChanges | None = None
    """These change `rules.span` for these problems."""

    def rules(self, shared: Rules) -> Rules:
        own = {"budget": self.budget, "max_tool_calls": self.max_tool_calls, "density": self.density}
        span = shared.span.model_copy(update=self.span.model_dump(exclude_none=True) if self.span else {})
        return shared.model_copy(
            update={key: value for key, value in own.items() if value is not None} | {"span": span}
        )


class RolloutConfig(Settings):
    backend: BackendName = Field(default_factory=default_backend)
    """The workers' back end; default: `vllm_native` on a GPU with vLLM installed, and otherwise `hf`."""
    workers: PositiveInt | None = None
    """Rollout workers; default: as many as the GPUs allow, or one."""
    colocate: bool = True
    """Workers share the learners' GPUs, and sleep during updates. With `max_staleness` the default is false."""
    max_staleness: NonNegativeInt = 0
    """Steps that the workers may run ahead of the learner, taking new weights in mid-episode; 0: on-policy."""
    weight_transport: Literal["auto", "direct", "object_store"] = "auto"
    """`direct` is CUDA IPC on a shared GPU and NCCL between GPUs; `auto` takes it on GPUs, else Ray's object store."""
    engine: EngineSettings = EngineSettings()
    """Each worker's engine."""
    vllm: RolloutVllmSettings = RolloutVllmSettings()
    """The settings of each worker's vLLM, if its back end has one."""

    @model_validator(mode="before")
    @classmethod
    def _apart_when_ahead(cls, values: Any) -> Any:
        ahead = isinstance(values, dict) and str(values.get("max_staleness", 0)) != "0"
        return {"colocate": False} | values if ahead else values

    @model_validator(mode="after")
    def _own_devices(self) -> Self:
        if self.max_staleness and self.colocate:
            raise ValueError("max_staleness needs `colocate: false`, since workers and learners then run at once")
        return self

    @property
    def gpus_per_worker(self) -> int:
        return 1 if self.backend == "hf" else self.vllm.tensor_parallel


class WorkerSettings(EnvironmentSettings, ToolSettings):
    """A rollout worker needs these keys of the RL config, and `rules.max_context`."""

    rollout: RolloutConfig
    max_context: PositiveInt | None = None
    cpu_bf16: bool = False
    system_prompt: str | None = None
