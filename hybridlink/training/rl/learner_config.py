"""These settings govern HybridRL's updates: the optimizer, the policy loss and the distillation's teacher."""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from hybridlink.config.loader import Settings
from hybridlink.config.run import RunSettings

LossName = Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"]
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


class GrpoSettings(Settings):
    average: Literal["token", "episode"] = "token"
    """Either every sampled token or every episode counts equally in the loss."""


class DapoSettings(Settings):
    clip_high: PositiveFloat = 0.28
    """The ratio is clipped at 1 plus this; `clip` gives the lower bound."""
    overlong_buffer: float = Field(default=0.2, ge=0, le=1)
    """Over this last share of the budget, a length penalty grows from 0 to 1. With 0 there is none."""
    mask_truncated: bool = False
    """Leave episodes that did not end by themselves out of the loss. Their rewards still count in their group."""


class GspoSettings(Settings):
    clip_low: float = Field(default=3e-4, gt=0, lt=1)
    """An episode's ratio is clipped at 1 minus this."""
    clip_high: PositiveFloat = 4e-4
    """An episode's ratio is clipped at 1 plus this."""


class CispoSettings(Settings):
    max_ratio: float = Field(default=5.0, ge=1)
    """The ratio that weights a token's gradient is capped at this."""


class Distillation(Settings):
    teacher: str | None = None
    """The teacher is a folder or Hub id with the same tokenizer. The default is the run's starting model."""
    weight: PositiveFloat = 1.0
    """A token's advantage grows by this weight times the teacher's log-prob less the student's."""
    max_thought_tokens: PositiveInt = 512
    """The teacher writes at most this many tokens for a span. Text after an unfinished thought is not guided."""


class UpdateSettings(RunSettings):
    """The RL config has these keys at its top level."""

    steps: PositiveInt = 200
    """Rounds of rollouts, each followed by its updates."""
    minibatches: PositiveInt = 8
    """Updates in a step."""
    micro_batch_tokens: PositiveInt = 16888
    """Positions in one rank's forward pass. The default is lowered to fit a small GPU."""
    temperature: PositiveFloat = 1.0
    """The rollouts' sampling temperature. There is no top-k, top-p or penalty, which the learner could not replay."""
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
    """`grpo`, `dr_grpo` and `dapo` cap the ratio of a token with a negative advantage at this."""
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

    @model_validator(mode="after")
    def _no_ignored_setting(self) -> Self:
        for key, losses in _READ_BY.items():
            if self.loss not in losses and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} has no effect with `loss: {self.loss}`; it is for {', '.join(losses)}")
        return self

    def lr_at(self, step: int) -> float:
        """Steps count from 1. The schedule has no state, so a resumed or extended run is always on it."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        decay_steps = max(self.steps, step) - self.warmup_steps
        return self.lr * _DECAYS[self.lr_schedule]((step - self.warmup_steps - 1) / decay_steps)


class LearnerSettings(UpdateSettings):
    """A learner also needs these facts about the run's rollouts and validation."""

    budget: int  # This is `rules.budget`, by which Dr. GRPO divides.
    off_policy: bool  # The sampler's log-probs come from other arithmetic or older weights than the learner's.
    heldout_density: int | None
