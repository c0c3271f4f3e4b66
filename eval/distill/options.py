"""The options of `hybridlink data distill` beyond those of generation."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from rollout.options import BackendOptions, Generation


class DistillOptions(BackendOptions, Generation):
    samples: PositiveInt = 4
    """Episodes sampled for each problem."""
    keep: PositiveInt = 1
    """The most right episodes of a problem that are kept; the shortest come first."""
    share: float = Field(default=0.8, gt=0, le=1)
    """Of the routine reasoning steps, the most predictable share becomes latent."""
    temperature: NonNegativeFloat = 0.7
    """Divides the logits before a token is sampled; 0 is greedy."""
