"""Each policy loss has its own settings, and so has the distillation's teacher."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from hybridlink.config.loader import Settings

LossName = Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"]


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
