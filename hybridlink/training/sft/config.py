"""The settings of a HybridSFT run. The defaults are the paper's."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hybridlink.config.generation import Span
from hybridlink.config.loader import Settings
from hybridlink.data.sources import Source, as_list
from hybridlink.training.config import TrainingConfig

StageName = Literal["format_activation", "hybridlink_activation", "link_refit", "self_conditioned"]


class Stage(Settings):
    epochs: NonNegativeFloat = 1
    """Passes over the data. It may be a fraction, and 0 skips the stage."""
    lr: PositiveFloat = 7e-6
    """The peak learning rate of the cosine schedule."""
    batch_size: PositiveInt | None = None
    """Replaces the run's `batch_size` in this stage."""
    limit: PositiveInt | None = None
    """Train on this many of the examples only."""


class LinkStage(Stage):
    lr: PositiveFloat = 2e-4
    """The peak learning rate of the cosine schedule."""
    link_lr: PositiveFloat | None = None
    """The link's own peak learning rate, for dense thoughts, where the backbone trains too. By default `lr`."""


class RefitStage(Stage):
    epochs: NonNegativeFloat = 0
    """Passes over the data. It may be a fraction, and 0 skips the stage."""
    lr: PositiveFloat = 3e-3
    """The peak learning rate of the cosine schedule."""


class SelfConditionedStage(Stage):
    link_lr: PositiveFloat = 5e-5
    """The link's peak learning rate; `lr` is the backbone's."""
    rounds: PositiveInt = 1
    """Parallel passes, each on the link's outputs from the last, with the gradient through all; 1 is the paper's."""
    self_distillation: NonNegativeFloat = 0
    """The weight of a term that draws the states after a span to those that the span gives as text; 0 is off."""


class Stages(Settings):
    format_activation: Stage = Stage()
    """Stage 1: the backbone learns the format, with spans as text."""
    hybridlink_activation: LinkStage = LinkStage()
    """Stage 2: the link learns to predict the next gold embedding."""
    link_refit: RefitStage = RefitStage()
    """For dense thoughts, and off by default: the link alone catches up with the backbone that stage 2 left."""
    self_conditioned: SelfConditionedStage = SelfConditionedStage()
    """Stage 3: backbone and link train together, on the link's own outputs."""


def _numbers(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else as_list(value)


def _ascending(values: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted({*values}))


class SFTConfig(TrainingConfig):
    data: Annotated[tuple[Source, ...], BeforeValidator(as_list), Field(min_length=1)]
    """The trajectories: one source, or a list to mix."""
    link_loss_weight: PositiveFloat = 1
    """The weight of the link loss and the latent decoder's loss, beside the cross-entropy; 1 is the paper's."""
    decoder_loss_weight: PositiveFloat | None = None
    """The latent decoder's own weight, in place of `link_loss_weight`."""
    text_only: bool = False
    """Train the baseline: spans are plain text, and the backbone's two stages use the text loss."""
    tokens_per_thought: PositiveInt = 1
    """The most gold tokens that a latent step stands for; 1 is the paper's method."""
    densities: Annotated[tuple[PositiveInt, ...], BeforeValidator(_numbers), AfterValidator(_ascending)] = ()
    """Teach these densities, such as `2,4,8`, of which a request picks one. A density is the most tokens in a step
    or, with `chunking: surprisal`, the mean that is aimed at. None is above `tokens_per_thought`."""
    chunking: Literal["clause", "surprisal", "digit", "equation"] = "clause"
    """Where chunks start: after a clause, at the tokens that the stage-1 model finds hardest, at each digit, or
    with `equation` after a clause and at each digit of a result."""
    pause_tokens: bool = False
    """Train the control: spans take as many steps, but every step's input is one learnt vector."""
    text_share: float = Field(default=0, ge=0, lt=1)
    """The share of the rows that are trained with their spans as plain text."""
    system_prompt: str | None = None
    """By default the records' own, or one that describes the tools in the data."""
    span: Span = Span()
    """The bounds and the exit rule of latent spans, which the checkpoint keeps for generation."""
    max_length: PositiveInt = 16888
    """Rows of more tokens are dropped and counted."""
    batch_size: PositiveInt = 16
    """Examples in an update, over all ranks."""
    micro_batch_size: PositiveInt | None = None
    """Examples in a rank's forward pass, on average. By default 1, or with `micro_batch_tokens` as many as fit."""
    micro_batch_tokens: PositiveInt | None = None
    """Pack a rank's forward passes up to this many tokens. A longer example goes alone."""
    share_prefixes: bool = False
    """Run what a pass's examples begin with only once, in the stages that read gold tokens or chunks with a gradient.
    It changes only rounding. Stage 1 in the chat format always does."""
    warmup: float = Field(default=0.1, ge=0, lt=1)
    """The share of each stage's updates in which the learning rate rises."""
    stages: Stages = Stages()
    """The epochs and learning rates of the stages."""

    @model_validator(mode="after")
    def _something_to_do(self) -> Self:
        if not self.schedule():
            raise ValueError("every stage has 0 epochs")
        return self

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        last = self.stages.self_conditioned
        if self.text_only and self.densities:
            raise ValueError("with text_only there are no thoughts to give `densities`")
        if max(self.densities, default=1) > self.tokens_per_thought:
            raise ValueError(f"a density of {self.densities[-1]} needs tokens_per_thought of at least that")
        if self.chunking == "surprisal" and not self.densities:
            raise ValueError("`chunking: surprisal` needs `densities`, the mean tokens in a step")
        if self.chunking in ("digit", "equation") and (self.text_only or self.tokens_per_thought == 1):
            raise ValueError(f"`chunking: {self.chunking}` needs tokens_per_thought above 1, and no text_only")
        if self.text_only and self.pause_tokens:
            raise ValueError("text_only and pause_tokens are two controls; choose one")
        if (self.text_only or self.pause_tokens) and last.epochs and (last.rounds > 1 or last.self_distillation):
            control = "text_only" if self.text_only else "pause_tokens"
            raise ValueError(f"with {control} there are no thoughts for `rounds` or `self_distillation` to train")
        if self.stages.link_refit.epochs and (self.text_only or self.pause_tokens or self.tokens_per_thought == 1):
            raise ValueError("`stages.link_refit` needs tokens_per_thought above 1, and no text_only or pause_tokens")
        return self

    def trains_link_alone(self, name: StageName) -> bool:
        """Whether the backbone is frozen in that stage."""
        one_token = self.tokens_per_thought == 1 and not self.pause_tokens
        return name == "link_refit" or (name == "hybridlink_activation" and one_token)

    def schedule(self) -> dict[StageName, Stage]:
        """The stages that run, in order."""
        skipped = "hybridlink_activation" if self.text_only else None
        return {name: stage for name, stage in self.stages if stage.epochs and name != skipped}  # type: ignore[misc]
