"""The settings of HybridRL's reward."""

from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from hybridlink.config.loader import Settings
from hybridlink.data.sources import as_list
from tools.settings import FunctionReference, Seconds, ToolNames


class Cost(Settings):
    """A bonus for the right episodes of a group: `weight` times the cheapest one's cost over their own."""

    weight: PositiveFloat = 0.5
    tool_call: NonNegativeFloat = 20  # what a call costs, in forward passes


class RewardFunction(Settings):
    function: FunctionReference
    weight: float = 1.0
    timeout: Seconds = 30.0

    @model_validator(mode="before")
    @classmethod
    def _bare_reference(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value


class RewardConfig(Settings):
    correct: NonNegativeFloat = 1.0  # times the score
    format: NonNegativeFloat = 1.0  # taken off a malformed episode
    tool: NonNegativeFloat | None = None  # added to a right episode that used all of `bonus_tools`; default: 0.1
    bonus_tools: ToolNames | None = None  # default: all that the agent has
    require_latent: bool | None = None  # is an episode without a span malformed? Default: unless text only
    cost: Cost | None = None
    functions: Annotated[tuple[RewardFunction, ...], BeforeValidator(as_list)] = ()  # the user's own terms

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
