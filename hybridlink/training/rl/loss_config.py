"""The settings of HybridRL's loss: those of each policy loss, and of the teacher."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from hybridlink.config.loader import Settings

LossName = Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"]


class GrpoSettings(Settings):
    average: Literal["token", "episode"] = "token"
    """What counts equally in the loss: every sampled token, or every episode."""


class DapoSettings(Settings):
    clip_high: PositiveFloat = 0.28
    """The ratio is clipped at 1 plus this; `clip` gives the lower bound."""
    overlong_buffer: float = Field(default=0.2, ge=0, le=1)
    """The last share of the budget, over which a length penalty grows from 0 to 1; 0: no penalty."""
    mask_truncated: bool = False
    """Leave episodes that did not end by themselves out of the loss. Their rewards still count in their group."""


class GspoSettings(Settings):
    clip_low: float = Field(default=3e-4, gt=0, lt=1)
    """An episode's ratio is clipped at 1 minus this."""
    clip_high: PositiveFloat = 4e-4
    """An episode's ratio is clipped at 1 plus this."""


class CispoSettings(Settings):
    max_ratio: float = Field(default=5.0, ge=1)
    """The cap on the ratio that weights a token's gradient."""


class Distillation(Settings):
    teacher: str | None = None
    """A folder or Hub id of a model with the same tokenizer; default: the model that the run starts from."""
    weight: PositiveFloat = 1.0
    """Times the teacher's log-prob of a token less the student's, this is added to the token's advantage."""
    max_thought_tokens: PositiveInt = 512
    """The most that the teacher writes in place of a latent span. Text after an unfinished thought is not guided."""
