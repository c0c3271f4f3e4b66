"""These settings define HybridRL's reward."""

from typing import Annotated, Self

from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from hybridlink.config.loader import Settings
from hybridlink.data.sources import as_list
from tools.plugins.hosted import HostedFunction
from tools.settings import FunctionReference, Seconds, Shorthand, ToolNames


class Cost(Settings):
    """Each right episode of a group gets a bonus of `weight` times the cheapest one's cost over their own."""

    weight: PositiveFloat = 0.5
    """The bonus of the cheapest right episode."""
    tool_call: NonNegativeFloat = 20
    """What a tool call costs, in KV positions."""


class RewardFunction(Shorthand):
    function: FunctionReference
    """The function, as FILE.py:NAME."""
    weight: float = 1.0
    """The function's value is multiplied by this."""
    timeout: Seconds = 30.0
    """A call may take this many seconds."""
    processes: PositiveInt = 4
    """Calls that may run at once, each in a process that has loaded the file."""

    def hosted(self) -> HostedFunction:
        return HostedFunction(self.function, self.timeout, self.processes, is_reward=True)


class RewardConfig(Settings):
    correct: NonNegativeFloat = 1.0
    """The weight of the environment's reward, or else of the answer's score."""
    format: NonNegativeFloat = 1.0
    """The penalty for a malformed episode. With an `environment` the default is 0."""
    tool: NonNegativeFloat | None = None
    """The bonus of a right episode that used all `bonus_tools`; default: 0.1, or 0 with `cost` or an `environment`."""
    bonus_tools: ToolNames | None = None
    """The tools that earn that bonus; default: all that the agent has."""
    require_latent: bool | None = None
    """An episode without a latent span is malformed; default: unless the agent is text-only, or with `cost`."""
    cost: Cost | None = None
    """A bonus for right episodes that take few KV positions; `{}` takes the defaults."""
    functions: Annotated[tuple[RewardFunction, ...], BeforeValidator(as_list)] = ()
    """Your own reward functions."""
    deadline: Seconds | None = None
    """Seconds from an episode's end within which it must have its reward, queueing included, or is left out."""

    @model_validator(mode="after")
    def _free_choice(self) -> Self:
        if self.cost and (self.tool or self.require_latent):
            raise ValueError("with `cost` the policy chooses how to think, so leave out `tool` and `require_latent`")
        return self

    def for_agent(self, tools: tuple[str, ...], text_only: bool) -> Self:
        defaults = {
            "bonus_tools": tools,
            "require_latent": not (text_only or self.cost),
            "tool": 0 if self.cost else 0.1,
        }
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})
