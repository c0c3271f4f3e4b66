"""`hybridlink compress` and `hybridlink data distill` have these options beyond those of generation."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from eval.runner.options import EvalOptions, RewardOptions
from hybridlink.data.sources import as_list
from rollout.options import BackendOptions, Generation
from rollout.teams.roster import TeamOptions

# These commands choose for themselves how a model thinks and drafts, and they run no teams.
UNUSED_KEYS = ("text_only", "density", "confidence", "draft", *TeamOptions.model_fields)

Confidences = Annotated[
    tuple[Annotated[float, Field(ge=0, le=1)], ...],
    BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else as_list(value)),
    AfterValidator(lambda values: tuple(sorted({*values}))),
    Field(min_length=1),
]


class _Options(RewardOptions, BackendOptions, Generation):
    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if unused := sorted(self.model_fields_set & {*UNUSED_KEYS}):
            raise ValueError(f"{unused[0]} has no effect here")
        return self

    def _for_eval(self, **changes: Any) -> EvalOptions:
        shared = {key: value for key, value in self if key in EvalOptions.model_fields}
        return EvalOptions.model_validate(shared | {"baseline_tools": True} | changes)


class DistillOptions(_Options):
    samples: PositiveInt = 4
    """This many episodes are sampled for each problem."""
    keep: PositiveInt = 1
    """At most this many right episodes of a problem are kept. The shortest come first."""
    share: float = Field(default=0.8, gt=0, le=1)
    """This share of the routine reasoning steps, the most predictable ones, becomes latent."""
    temperature: NonNegativeFloat = 0.7
    """The logits are divided by this before a token is sampled; 0 is greedy."""

    @model_validator(mode="after")
    def _chats_are_not_labelled(self) -> Self:
        if self.runs_user_code and (unused := sorted(self.model_fields_set & {"share", "span"})):
            raise ValueError(f"{unused[0]} has no effect with an environment or reward functions")
        return self

    @property
    def runs_user_code(self) -> bool:
        return bool(self.environment or self.reward_functions)

    def for_sampling(self) -> EvalOptions:
        return self._for_eval(span={})


class CompressOptions(_Options):
    limit: PositiveInt | None = None
    """Sample replies to only this many of the training prompts."""
    samples: PositiveInt = 1
    """This many replies are sampled for each training prompt."""
    sample_temperature: NonNegativeFloat = 0.6
    """The training replies are sampled at this temperature. `temperature` is that of validation and test."""
    validation_size: PositiveInt | None = None
    """This many prompts are held out to choose the confidence: by default a tenth, and at most 200."""
    test_size: PositiveInt | None = None
    """This many prompts are held out for the verdict: by default a fifth, and at most 500, or all of `--test`."""
    confidences: Confidences = (0.8, 0.9, 0.97)
    """Merged thoughts are measured at each of these confidences."""
    timed: PositiveInt = 16
    """This many of the test prompts run one at a time, and give each method's seconds."""
    workers: PositiveInt | None = None
    """This many Ray workers share the sampling. Like `backend`, it does not apply to validation and test."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and not self.sample_temperature:
            raise ValueError("with a sample temperature of 0, all samples of a prompt would be the same")
        return self

    def for_sampling(self) -> EvalOptions:
        """vLLM samples in a Ray worker, since it gives its memory back only when its process ends."""
        workers = self.workers or (1 if self.backend != "hf" else None)
        return self._for_eval(
            temperature=self.sample_temperature, workers=workers, timed=0, span={}, reward_functions=()
        )

    def for_measuring(self, timed: bool = False) -> EvalOptions:
        """Every method runs on `hf`, the one back end that verifies drafts."""
        return self._for_eval(backend="hf", vllm={}, workers=None, samples=1, timed=self.timed * timed)
