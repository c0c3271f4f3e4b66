"""These are the settings of a HybridRL run. The defaults are the paper's."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hybridlink.config.generation import Rules
from hybridlink.config.loader import merge
from hybridlink.data.sources import SEEDS, as_list
from hybridlink.training.config import TrainingConfig
from hybridlink.training.rl.loss_config import (
    CispoSettings,
    DapoSettings,
    Distillation,
    GrpoSettings,
    GspoSettings,
    LossName,
)
from hybridlink.training.rl.reward_config import RewardConfig
from hybridlink.training.rl.rollout_config import RolloutConfig, RolloutRules, TaskSource, WorkerSettings
from tools.settings import EnvironmentSettings, ToolNames

# Each function maps the share of the decay that is done to the share of `lr` that is left.
_DECAYS = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
_TOKEN_CLIPPING = ("grpo", "dapo", "dr_grpo")
# Only the listed losses read these keys.
_READ_BY = {"clip": _TOKEN_CLIPPING, "dual_clip": _TOKEN_CLIPPING} | {
    name: (name,) for name in ("grpo", "dapo", "gspo", "cispo")
}


class RLConfig(EnvironmentSettings, TrainingConfig):
    data: Annotated[tuple[TaskSource, ...], BeforeValidator(as_list), Field(min_length=1)]
    """The problems: one source or a list of them. With an `environment` the default is `seeds`."""
    tools: ToolNames | None = None
    """The agent's tools; default: the checkpoint's, and the plug-ins."""
    system_prompt: str | None = None
    """Default: a problem's own, or the checkpoint's."""
    steps: PositiveInt = 200
    """Rounds of rollouts, each followed by its updates."""
    prompts_per_step: PositiveInt = 64
    """Problems in a step."""
    group_size: PositiveInt = 8
    """Episodes sampled for each problem."""
    minibatches: PositiveInt = 8
    """Updates in a step."""
    micro_batch_tokens: PositiveInt = 16888
    """Positions in one rank's forward pass. The default is lowered to fit a small GPU."""
    temperature: PositiveFloat = 1.0
    """The rollouts' sampling temperature. There is no top-k, top-p or penalty, which the learner could not replay."""
    rules: RolloutRules = RolloutRules()
    """The limits and guards of an episode."""
    reward: RewardConfig = RewardConfig()
    """The terms of the reward."""
    lr: PositiveFloat = 1e-6
    """AdamW's learning rate, at its peak."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up, towards 0 after the last step."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises linearly to `lr`."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    loss: LossName = "grpo"
    """The policy loss. Its own settings are under the key of its name."""
    clip: float = Field(default=0.2, gt=0, lt=1)
    """`grpo` and `dr_grpo` clip a token's ratio at 1 plus or minus this, and `dapo` at 1 minus this."""
    dual_clip: float = Field(default=3.0, gt=1)
    """With those three, the cap on the ratio of a token whose advantage is negative."""
    grpo: GrpoSettings = GrpoSettings()
    """The settings of `loss: grpo`."""
    dapo: DapoSettings = DapoSettings()
    """The settings of `loss: dapo`."""
    gspo: GspoSettings = GspoSettings()
    """The settings of `loss: gspo`."""
    cispo: CispoSettings = CispoSettings()
    """The settings of `loss: cispo`."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL to the starting model, of which each learner then holds a whole copy."""
    importance_cap: float = Field(default=2.0, ge=1)
    """The cap on the importance weights that correct for vLLM's arithmetic, or for stale weights."""
    latent_rounds: NonNegativeInt = 0
    """Passes that recompute the latent vectors, so that the loss trains them and the link; 0: they are constants."""
    readability: NonNegativeFloat = 0.1
    """With `latent_rounds`, the weight of the term that keeps the thoughts readable."""
    distillation: Distillation | None = None
    """A frozen teacher that thinks in text and guides the student's text tokens; `{}` takes the defaults."""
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
    def _no_ignored_setting(self) -> Self:
        for key, losses in _READ_BY.items():
            if self.loss not in losses and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} has no effect with `loss: {self.loss}`; it is for {', '.join(losses)}")
        return self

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
    def off_policy(self) -> bool:
        """Tell whether the sampler's log-probs come from other arithmetic or older weights than the learner's."""
        return self.rollout.backend != "hf" or self.rollout.max_staleness > 0

    def lr_at(self, step: int) -> float:
        """Steps count from 1. The schedule has no state, so a resumed or extended run is always on it."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        decay_steps = max(self.steps, step) - self.warmup_steps
        return self.lr * _DECAYS[self.lr_schedule]((step - self.warmup_steps - 1) / decay_steps)
