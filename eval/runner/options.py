"""`hybridlink eval` has these options beyond those of generation."""

from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from eval.tasks.grading import CODE_SECONDS
from hybridlink.config.loader import Settings
from hybridlink.data.llm_judge import JudgeSettings
from hybridlink.data.sources import as_list
from hybridlink.training.rl.reward_config import RewardFunction
from rollout.options import BackendOptions, Generation
from tools.settings import EnvironmentSettings


class RewardOptions(EnvironmentSettings):
    reward_functions: Annotated[tuple[RewardFunction, ...], BeforeValidator(as_list)] = ()
    """The weighted sum of these functions is the score. Each is FILE.py:NAME, as in RL's `reward.functions`."""


class EndpointSettings(Settings):
    key_env: str | None = None
    """The environment variable that holds the endpoint's key. Without it, no key is sent."""
    concurrency: PositiveInt = 8
    """This many episodes run at once."""
    timeout: PositiveFloat = 600.0
    """One reply may take this many seconds."""
    retries: NonNegativeInt = 5
    """A request is tried this many more times after a time-out, a rate limit or a server error."""
    body: dict[str, Any] = Field(default_factory=dict)
    """These fields are added to each request, and a null removes one: `{reasoning_effort: low, temperature: null}`."""


class EvalOptions(RewardOptions, BackendOptions, Generation):
    samples: PositiveInt = 1
    """Episodes for each problem, for avg@k, pass@k and pass^k."""
    timed: NonNegativeInt = 0
    """Run the first N problems one at a time, and report only their seconds. The rest then draft as they would
    alone, so that the forward passes are those of one sequence too."""
    baseline_tools: bool = False
    """Give the tools to `baseline` and to plain chat models too, which call them as their template does."""
    workers: PositiveInt | None = None
    """Share the problems among this many Ray workers; default: none, this process."""
    ray_address: str | None = None
    """The cluster of the workers; default: RAY_ADDRESS, or a Ray of its own."""
    retry_failed: bool = False
    """Generate again the episodes in `--out` in which a tool or the environment broke."""
    code_timeout: PositiveFloat = CODE_SECONDS
    """Processor seconds for a program's tests."""
    judge: JudgeSettings = JudgeSettings()
    """The LLM judge, for the tasks that need one."""
    endpoint: EndpointSettings = EndpointSettings()
    """These settings apply to a `--model` that is a URL."""
    price: NonNegativeFloat | None = None
    """The price of one device for an hour, for the estimate of cost."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.ray_address and not self.workers:
            raise ValueError("--ray-address needs --workers")
        if self.timed and (self.workers or 1) > 1:
            raise ValueError("--timed runs one sequence at a time, so it takes no --workers")
        return self
