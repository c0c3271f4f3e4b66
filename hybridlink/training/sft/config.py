"""The settings of a HybridSFT run. The defaults are the paper's."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from hybridlink.config.generation import Span
from hybridlink.config.loader import Settings
from hybridlink.data.sources import Source, as_list
from hybridlink.training.config import TrainingConfig

StageName = Literal["format_activation", "hybridlink_activation", "self_conditioned"]


class Stage(Settings):
    epochs: NonNegativeFloat = 1  # may be a fraction; 0 skips the stage
    lr: PositiveFloat = 7e-6
    batch_size: PositiveInt | None = None  # replaces the run's
    limit: PositiveInt | None = None  # train on this many of the examples only


class LinkStage(Stage):
    lr: PositiveFloat = 2e-4


class SelfConditionedStage(Stage):
    link_lr: PositiveFloat = 5e-5


class Stages(Settings):
    format_activation: Stage = Stage()
    hybridlink_activation: LinkStage = LinkStage()
    self_conditioned: SelfConditionedStage = SelfConditionedStage()


class SFTConfig(TrainingConfig):
    data: Annotated[tuple[Source, ...], BeforeValidator(as_list), Field(min_length=1)]
    text_only: bool = False  # the baseline: spans are plain text, and the backbone's two stages use the text loss
    tokens_per_thought: PositiveInt = 1  # the most gold tokens that a latent step stands for; 1 is the paper's method
    text_share: float = Field(default=0, ge=0, lt=1)  # of the rows, which are trained with their spans as plain text
    system_prompt: str | None = None  # default: the records' own, or one that describes the tools in the data
    span: Span = Span()
    max_length: PositiveInt = 16888
    batch_size: PositiveInt = 16  # examples in an update, over all ranks
    micro_batch_size: PositiveInt = 1  # examples in a rank's forward pass, on average
    warmup: float = Field(default=0.1, ge=0, lt=1)
    stages: Stages = Stages()

    @model_validator(mode="after")
    def _something_to_do(self) -> Self:
        if not self.schedule():
            raise ValueError("every stage has 0 epochs")
        return self

    def schedule(self) -> dict[StageName, Stage]:
        """The stages that run, in order."""
        skipped = "hybridlink_activation" if self.text_only else None
        return {name: stage for name, stage in self.stages if stage.epochs and name != skipped}  # type: ignore[misc]
