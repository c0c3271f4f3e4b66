"""The settings of HybridRL's rollouts: rules, sources of problems, and workers."""

from typing import Self

from pydantic import (
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from hybridlink.config.backend import BackendName, VllmSettings, check_backend
from hybridlink.config.generation import EngineSettings, Rules, SpanChanges
from hybridlink.config.loader import Settings
from hybridlink.data.sources import Source


class RolloutRules(Rules):
    budget: PositiveInt = 5000
    count_tool_tokens: bool = True
    max_context: PositiveInt | None = 16888
    max_tool_calls: NonNegativeInt = 3
    think_guard: bool = False
    result_guard: bool = False


class TaskSource(Source):
    """A source of problems, with the rules that differ from the run's."""

    budget: PositiveInt | None = None
    max_tool_calls: NonNegativeInt | None = None
    span: SpanChanges | None = None

    def rules(self, shared: Rules) -> Rules:
        own = {"budget": self.budget, "max_tool_calls": self.max_tool_calls}
        span = shared.span.model_copy(update=self.span.model_dump(exclude_none=True) if self.span else {})
        return shared.model_copy(
            update={key: value for key, value in own.items() if value is not None} | {"span": span}
        )


class RolloutConfig(Settings):
    backend: BackendName = "hf"
    workers: PositiveInt | None = None  # default: as many as the GPUs allow, or one
    colocate: bool = True  # share the learners' GPUs, and sleep during updates
    overlap: bool = False  # roll out the next step during this one's update, on weights one step old
    engine: EngineSettings = EngineSettings()
    vllm: VllmSettings = VllmSettings()

    @model_validator(mode="after")
    def _own_devices(self) -> Self:
        check_backend(self.backend, self.vllm)
        if self.overlap and self.colocate:
            raise ValueError("overlap needs `colocate: false`, since workers and learners then run at once")
        return self

    @property
    def gpus_per_worker(self) -> int:
        return self.vllm.tensor_parallel if self.backend == "vllm" else 1
