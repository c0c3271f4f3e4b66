"""A checkpoint's `hybridlink.json` says how it was trained to be run, and the shape of its link."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from hybridlink.config.generation import Span
from hybridlink.config.loader import Settings
from hybridlink.errors import InputError
from hybridlink.markup import FormatName
from hybridlink.model.links.lookahead import HEAD_SIZE, LookaheadLink
from hybridlink.model.links.paper import HybridLink
from hybridlink.model.renderer import Renderer
from hybridlink.utils.published import public_settings

DENSITY_LINE = "Thought density: "
Link = HybridLink | LookaheadLink


class LookaheadConfig(Settings):
    """These are the keyword arguments of `LookaheadLink`."""

    width: PositiveInt = Field(multiple_of=HEAD_SIZE)
    layers: PositiveInt
    window: int = Field(default=1024, ge=2)
    vocabulary: tuple[NonNegativeInt, ...] = Field(min_length=1, repr=False)
    reserved: tuple[NonNegativeInt, ...]
    closing: tuple[NonNegativeInt, ...] = Field(repr=False)

    @classmethod
    def of(cls, renderer: Renderer, tokens: Iterable[int], **shape: int) -> "LookaheadConfig":
        """Describe a link that writes `tokens`, less the anchors and stop tokens."""
        reserved = {*renderer.anchors, *renderer.stop_ids}
        pieces = renderer.tokenizer.get_vocab().items()
        # A byte-level vocabulary spells other bytes with letters and signs, so an ASCII digit in a piece is a digit.
        closing = [token for piece, token in pieces if re.search("[0-9]", piece) and not piece.startswith("<")]
        ids = {"vocabulary": sorted({*tokens} - reserved), "reserved": sorted(reserved), "closing": sorted(closing)}
        return cls.model_validate(ids | shape)


class AgentConfig(Settings):
    """This says how a checkpoint was trained to be run."""

    format: FormatName = "paper"
    text_only: bool = False
    tokens_per_thought: PositiveInt = 1
    densities: tuple[PositiveInt, ...] = ()  # A request picks one of these, which are in ascending order.
    lookahead: LookaheadConfig | None = None  # The link is the paper's if this is None.
    confidence: float = Field(default=0.9, ge=0, le=1)  # Merged thoughts use this unless a request has its own.
    untrained_anchors: tuple[str, ...] = ()  # These were added to a backbone that has not been trained since.
    span: Span = Span()
    system_prompt: str | None = None
    tools: tuple[str, ...] = ()
    tool_schemas: tuple[dict[str, Any], ...] = Field(default=(), repr=False)  # The model saw these in training.
    # The model card lists these training runs, so they keep only what may be published.
    recipe: tuple[Annotated[dict[str, Any], AfterValidator(public_settings)], ...] = Field(default=(), repr=False)

    def new_link(self, hidden_size: int) -> Link:
        """Build an untrained link of the shape that this config describes."""
        if self.lookahead:
            return LookaheadLink(hidden_size, self.tokens_per_thought, **dict(self.lookahead))
        return HybridLink(hidden_size, tokens_per_thought=self.tokens_per_thought)

    def with_density(self, system: str | None, density: int | None) -> str | None:
        """Return the system prompt whose first line asks for `density`. None keeps such a line, or takes the lowest."""
        if not self.densities:
            if density is not None:
                raise InputError("density: this model has no choice of them; it was trained without `densities`")
            return system
        line = re.match(rf"{DENSITY_LINE}([0-9]{{1,9}})(?:\n|\Z)", system or "")
        density = density or (int(line[1]) if line else self.densities[0])
        if density not in self.densities:
            raise InputError(f"density: this model has {', '.join(map(str, self.densities))}, and not {density}")
        return "\n".join(filter(None, [f"{DENSITY_LINE}{density}", (system or "")[line.end() if line else 0 :]]))
