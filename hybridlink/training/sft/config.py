"""These are the settings of a HybridSFT run. With the paper's link, the defaults are the paper's."""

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
from hybridlink.config.loader import Settings, merge
from hybridlink.data.sources import Source, as_list, check_weights
from hybridlink.training.config import TrainingConfig

StageName = Literal["format_activation", "hybridlink_activation", "self_conditioned"]


class Stage(Settings):
    epochs: NonNegativeFloat = 1
    """The number of passes over the data. It may be a fraction, and 0 skips the stage."""
    lr: PositiveFloat = 7e-6
    """The peak learning rate of the cosine schedule."""
    batch_size: PositiveInt | None = None
    """This replaces the run's `batch_size` in this stage."""
    limit: PositiveInt | None = None
    """The stage trains on only this many of the examples."""


class LinkStage(Stage):
    lr: PositiveFloat = 2e-4
    """The peak learning rate of the cosine schedule. With `link: lookahead` the default is 1e-3, for 4 epochs."""
    link_lr: PositiveFloat | None = None
    """The link's own peak learning rate, for dense thoughts, where the backbone trains too. The default is `lr`."""


class SelfConditionedStage(Stage):
    lr: PositiveFloat = 7e-6
    """The backbone's peak learning rate. With `link: lookahead` the default is 8e-4 with LoRA and 5e-5 without."""
    link_lr: PositiveFloat = 5e-5
    """The link's peak learning rate. With `link: lookahead` the default is 3e-4."""
    rounds: PositiveInt = 1
    """The paper's link runs this many parallel passes, each on its outputs from the one before."""
    hard_labels: bool = False
    """With `link: lookahead`, the stage learns the data's own tokens, and not the frozen backbone's distribution."""


class Stages(Settings):
    format_activation: Stage = Stage()
    """In stage 1, the backbone learns the format, with its reasoning as text."""
    hybridlink_activation: LinkStage = LinkStage()
    """In stage 2, the link learns from the backbone's states."""
    self_conditioned: SelfConditionedStage = SelfConditionedStage()
    """In stage 3, the backbone and the link train together, on the link's own thoughts."""


class LookaheadShape(Settings):
    width: PositiveInt = Field(default=1024, multiple_of=32)
    """The hidden size of the link's transformer."""
    layers: PositiveInt = 2
    """The number of its layers."""
    vocabulary: PositiveInt = 8192
    """The link writes this many of the data's commonest tokens, and can copy any other from its context."""


class SFTConfig(TrainingConfig):
    data: Annotated[tuple[Source, ...], BeforeValidator(as_list), Field(min_length=1), AfterValidator(check_weights)]
    """The trajectories: one source, or a list to mix."""
    link: Literal["paper", "lookahead"] = "paper"
    """`lookahead` chooses a chunk's tokens and then merges them, and it drafts text. `paper` regresses a vector."""
    lookahead: LookaheadShape = LookaheadShape()
    """The size of a new lookahead link. A starting checkpoint's own link keeps its size."""
    confidence: float = Field(default=0.9, ge=0, le=1)
    """The checkpoint merges a token when its lookahead link is this sure of it, unless a request says otherwise."""
    link_loss_weight: PositiveFloat = 1
    """The weight of the link's losses beside the backbone's. With `link: lookahead` the default is 0.2."""
    decoder_loss_weight: PositiveFloat | None = None
    """The latent decoder's own weight, in place of `link_loss_weight`."""
    text_only: bool = False
    """This trains the baseline, whose spans are plain text. A lookahead link then only drafts."""
    tokens_per_thought: PositiveInt = 1
    """The most tokens that a latent step stands for. With `link: lookahead` the default is 8."""
    pause_tokens: bool = False
    """This trains the control, whose spans take as many steps, each with the same learnt vector as its input."""
    text_share: float = Field(default=0, ge=0, lt=1)
    """This share of the rows is trained with its spans as plain text, so the model learns to choose either way."""
    system_prompt: str | None = None
    """The default is the records' own, or one that describes the tools in the data."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """The chat template gets these arguments, such as `{enable_thinking: false}`. Generate with the same ones."""
    span: Span = Span()
    """The checkpoint keeps these bounds for its spans. With `link: lookahead` the default is 1 step or more."""
    max_length: PositiveInt = 16888
    """Rows of more tokens are dropped and counted."""
    batch_size: PositiveInt = 16
    """The number of examples in an update, over all ranks."""
    micro_batch_size: PositiveInt | None = None
    """A rank's forward pass takes this many examples on average: by default 1, or all that fit `micro_batch_tokens`."""
    micro_batch_tokens: PositiveInt | None = None
    """A rank's forward passes are packed up to this many tokens. A longer example goes alone."""
    warmup: float = Field(default=0.1, ge=0, lt=1)
    """The learning rate rises during this share of each stage's updates."""
    stages: Stages = Stages()
    """The epochs and learning rates of the stages."""

    @model_validator(mode="before")
    @classmethod
    def _lookahead_defaults(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and values.get("link") == "lookahead"):
            return values
        stages = {
            "hybridlink_activation": {"epochs": 4, "lr": 1e-3},
            "self_conditioned": {"lr": 5e-5 if values.get("lora") is None else 8e-4, "link_lr": 3e-4},
        }
        span = {"min_steps": 1, "max_steps": 0}
        return merge({"tokens_per_thought": 8, "link_loss_weight": 0.2, "span": span, "stages": stages}, values)

    @model_validator(mode="after")
    def _something_to_do(self) -> Self:
        if not self.schedule():
            raise ValueError("every stage has 0 epochs")
        if self.link == "lookahead" and self.tokens_per_thought == 1:
            raise ValueError("`link: lookahead` needs tokens_per_thought above 1, which is its longest chunk")
        return self

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        paper_only = {
            "pause_tokens": self.pause_tokens,
            "decoder_loss_weight": self.decoder_loss_weight,
            "stages.self_conditioned.rounds": self.stages.self_conditioned.rounds > 1,
            "span.exit_rule": self.span.exit_rule != Span().exit_rule,
        }
        lookahead_only = {
            key: getattr(self, key) != SFTConfig.model_fields[key].default for key in ("lookahead", "confidence")
        } | {"stages.self_conditioned.hard_labels": self.stages.self_conditioned.hard_labels}
        for key, is_set in (paper_only if self.link == "lookahead" else lookahead_only).items():
            if is_set:
                raise ValueError(f"{key} has no effect with `link: {self.link}`")
        if self.text_only and self.pause_tokens:
            raise ValueError("text_only and pause_tokens are two controls; choose one")
        last = self.stages.self_conditioned
        if (self.text_only or self.pause_tokens) and last.epochs and last.rounds > 1:
            control = "text_only" if self.text_only else "pause_tokens"
            raise ValueError(f"with {control} there are no thoughts for `rounds` to train")
        return self

    @model_validator(mode="after")
    def _validate_with_the_template_of_training(self) -> Self:
        if self.validation and self.chat_template_kwargs:
            rules = self.validation.rules.model_copy(update={"chat_template_kwargs": self.chat_template_kwargs})
            object.__setattr__(self, "validation", self.validation.model_copy(update={"rules": rules}))
        return self

    def trains_link_alone(self, name: StageName) -> bool:
        """Tell whether the backbone is frozen in that stage."""
        one_token = self.tokens_per_thought == 1 and not self.pause_tokens
        return name == "hybridlink_activation" and (one_token or self.link == "lookahead")

    def schedule(self) -> dict[StageName, Stage]:
        """Return the stages that run, in order."""
        needless = "self_conditioned" if self.link == "lookahead" else "hybridlink_activation"
        stages: dict[Any, Stage] = dict(self.stages)
        return {
            name: stage for name, stage in stages.items() if stage.epochs and not (self.text_only and name == needless)
        }
