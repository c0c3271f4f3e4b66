"""The settings of a HybridRL run. The defaults are the paper's."""

from typing import Annotated

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from hybridlink.data.sources import as_list
from hybridlink.training.config import TrainingConfig
from hybridlink.training.rl.reward_config import RewardConfig
from hybridlink.training.rl.rollout_config import RolloutConfig, RolloutRules, TaskSource
from tools.settings import ToolNames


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
