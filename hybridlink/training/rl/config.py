"""The settings of a HybridRL run. The defaults are the paper's."""

from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hybridlink.config.backend import BackendName, VllmSettings, check_backend
from hybridlink.config.generation import EngineSettings, Rules, SpanChanges
from hybridlink.config.loader import Settings
from hybridlink.data.sources import Source, as_list
from hybridlink.training.config import TrainingConfig
from tools.settings import FunctionReference, Seconds, ToolNames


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


class Cost(Settings):
    """A bonus for the right episodes of a group: `weight` times the cheapest one's cost over their own."""

    weight: PositiveFloat = 0.5
    tool_call: NonNegativeFloat = 20  # what a call costs, in forward passes


class RewardFunction(Settings):
    function: FunctionReference
    weight: float = 1.0
    timeout: Seconds = 30.0

    @model_validator(mode="before")
    @classmethod
    def _bare_reference(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value


class RewardConfig(Settings):
    correct: NonNegativeFloat = 1.0  # times the score
    format: NonNegativeFloat = 1.0  # taken off a malformed episode
    tool: NonNegativeFloat | None = None  # added to a right episode that used all of `bonus_tools`; default: 0.1
    bonus_tools: ToolNames | None = None  # default: all that the agent has
    require_latent: bool | None = None  # is an episode without a span malformed? Default: unless text only
    cost: Cost | None = None
    functions: Annotated[tuple[RewardFunction, ...], BeforeValidator(as_list)] = ()  # the user's own terms

    @model_validator(mode="after")
    def _free_choice(self) -> Self:
        if self.cost and (self.tool or self.require_latent):
            raise ValueError("with `cost` the policy chooses how to think, so leave out `tool` and `require_latent`")
        return self

    def for_agent(self, tools: tuple[str, ...], text_only: bool) -> Self:
        defaults = {
            "bonus_tools": tools,
            "require_latent": not (text_only or self.cost),
            "tool": 0 if self.cost else 0.1,
        }
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})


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


class RLConfig(TrainingConfig):
    data: Annotated[tuple[TaskSource, ...], BeforeValidator(as_list), Field(min_length=1)]
    tools: ToolNames | None = None  # default: the checkpoint's, and the plug-ins
    system_prompt: str | None = None  # default: the checkpoint's
    steps: PositiveInt = 200
    prompts_per_step: PositiveInt = 64
    group_size: PositiveInt = 8
    minibatches: PositiveInt = 8  # updates in a step
    micro_batch_tokens: PositiveInt = 16888  # positions in one rank's forward pass
    temperature: PositiveFloat = 1.0  # no top-k, top-p or penalty: the learner could not replay them exactly
    rules: RolloutRules = RolloutRules()
    reward: RewardConfig = RewardConfig()
    lr: PositiveFloat = 1e-6
    weight_decay: NonNegativeFloat = 0.01
    clip: float = Field(default=0.2, gt=0, lt=1)
    dual_clip: float = Field(default=3.0, gt=1)
    kl: NonNegativeFloat = 0.0  # weight of the KL to the starting model
    importance_cap: float = Field(default=2.0, ge=1)  # of the weights that correct for vLLM, or for stale weights
    refill: NonNegativeInt = 0  # extra rounds of prompts to replace groups whose rewards are all equal
    save_every: PositiveInt = 10
    learners: PositiveInt | None = None  # default: as many as the GPUs allow, or one
    rollout: RolloutConfig = RolloutConfig()
    ray_address: str | None = None  # default: RAY_ADDRESS, or a Ray of its own

    @property
    def off_policy(self) -> bool:
        """Whether the sampler's log-probs come from other arithmetic or older weights than the learner's."""
        return self.rollout.backend != "hf" or self.rollout.overlap
