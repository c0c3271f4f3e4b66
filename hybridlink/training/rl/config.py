"""These are the settings of a HybridRL run. The defaults are the paper's."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from hybridlink.config.generation import Rules
from hybridlink.config.loader import merge
from hybridlink.data.sources import SEEDS, as_list, check_weights
from hybridlink.training.config import TrainingConfig
from hybridlink.training.rl.learner_config import LearnerSettings, UpdateSettings
from hybridlink.training.rl.reward_config import RewardConfig
from hybridlink.training.rl.rollout_config import RolloutConfig, RolloutRules, TaskSource, WorkerSettings
from tools.settings import EnvironmentSettings, ToolNames


class ClusterSettings(NamedTuple):
    """A run's Ray actors are placed and started with these settings."""

    learner: LearnerSettings
    worker: WorkerSettings
    learners: int | None
    ray_address: str | None


class RLConfig(EnvironmentSettings, UpdateSettings, TrainingConfig):
    data: Annotated[
        tuple[TaskSource, ...], BeforeValidator(as_list), Field(min_length=1), AfterValidator(check_weights)
    ]
    """The problems: one source or a list of them. With an `environment` the default is `seeds`."""
    tools: ToolNames | None = None
    """The agent's tools; default: the checkpoint's, and the plug-ins."""
    system_prompt: str | None = None
    """The system prompt; default: a problem's own, or the checkpoint's."""
    prompts_per_step: PositiveInt = 64
    """Problems in a step."""
    group_size: PositiveInt = 8
    """Episodes sampled for each problem."""
    rules: RolloutRules = RolloutRules()
    """The limits and guards of an episode."""
    reward: RewardConfig = RewardConfig()
    """The terms of the reward."""
    refill: NonNegativeInt = 0
    """Dynamic sampling: extra rounds of prompts, to replace groups whose rewards are all equal."""
    save_every: PositiveInt = 10
    """Steps between checkpoints."""
    learners: PositiveInt | None = None
    """Learner ranks; default: as many as the GPUs allow, or one."""
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    """The rollout workers."""
    ray_address: str | None = None
    """The Ray cluster; default: RAY_ADDRESS, or a Ray of its own."""

    @model_validator(mode="before")
    @classmethod
    def _environment_defaults(cls, values: Any) -> Any:
        """As in TRL, the reward is the environment's and the user's functions', unless more is asked for."""
        if not (isinstance(values, dict) and values.get("environment")):
            return values
        reward = values.get("reward") or {}
        reward = reward.model_dump(exclude_unset=True) if isinstance(reward, RewardConfig) else reward
        terms = {"reward": {"format": 0, "tool": 0} | reward} if isinstance(reward, dict) else {}
        return {"data": SEEDS} | values | terms

    @model_validator(mode="after")
    def _validate_under_the_runs_rules(self) -> Self:
        """`validation.rules` holds changes to `rules`. The stored config shows the result."""
        if self.validation:
            rules = Rules(**merge(self.rules.model_dump(), self.validation.rules.model_dump(exclude_unset=True)))
            object.__setattr__(self, "validation", self.validation.model_copy(update={"rules": rules}))
        return self

    @property
    def worker_settings(self) -> WorkerSettings:
        values = {name: value for name, value in self if name in WorkerSettings.model_fields}
        return WorkerSettings.model_construct(**values, max_context=self.rules.max_context)

    @property
    def learner_settings(self) -> LearnerSettings:
        return LearnerSettings.model_construct(
            self.model_fields_set,  # Only a `micro_batch_tokens` that the user left out is fitted to the GPU.
            **{name: getattr(self, name) for name in UpdateSettings.model_fields},
            budget=self.rules.budget,
            off_policy=self.rollout.backend != "hf" or self.rollout.max_staleness > 0,
            heldout_density=self.validation and self.validation.rules.density,
        )

    @property
    def cluster_settings(self) -> ClusterSettings:
        return ClusterSettings(self.learner_settings, self.worker_settings, self.learners, self.ray_address)
