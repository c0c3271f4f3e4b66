"""Examples whose spans are cut by another rule than the token cache's, which is by clause."""

import dataclasses
import functools
from dataclasses import dataclass, field

import numpy as np

from hybridlink.data.chunks import starts_by_digit, starts_by_equation
from hybridlink.episode import Thought
from hybridlink.model.renderer import Renderer
from hybridlink.training.sft.config import SFTConfig
from hybridlink.training.sft.examples import Data, check_span_bounds
from hybridlink.training.sft.token_cache import Example, Examples

RULES = {"digit": starts_by_digit, "equation": starts_by_equation}


@dataclass(frozen=True, eq=False)
class Rechunked(Examples):
    """`starts` has an entry for each span token of all rows, in order: whether a chunk starts there."""

    starts: np.ndarray = field(kw_only=True)

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.column("latent_tokens")])

    @functools.cached_property
    def latent_steps(self) -> list[int]:
        counted = np.cumsum(np.concatenate([[0], self.starts])) if self.condensed else np.arange(len(self.starts) + 1)
        return np.diff(counted[self._offsets]).tolist()

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        example, offset = super().__getitem__(index), self._offsets[index]
        for place, part in enumerate(example.segments):
            if isinstance(part, Thought) and self.condensed:
                own, offset = self.starts[offset : offset + len(part.ids)], offset + len(part.ids)
                sizes = np.diff(np.flatnonzero(own), append=len(own))
                example.segments[place] = dataclasses.replace(part, chunks=sizes.tolist())
        return example


def by_rule(data: Data, renderer: Renderer, config: SFTConfig) -> Data:
    """By one of `RULES`, which go by the tokens' texts and need no model."""
    rule, text_of = RULES[config.chunking], functools.cache(lambda token: renderer.decode([token]))
    limits, sources = config.densities or (config.tokens_per_thought,), len(config.data)
    steps: list[int] = []

    def cut(part: Examples, limit: int) -> Rechunked:
        spans = (span.ids for row in range(len(part)) for span in part[row].of_type(Thought))
        starts = [rule([*map(text_of, ids)], limit) for ids in spans]
        steps.extend(int(own.sum()) for own in starts)
        return Rechunked(part.table, part.rows, starts=np.concatenate([np.zeros(0, bool), *starts]))

    examples: list[Examples] = [cut(part, limits[index // sources]) for index, part in enumerate(data.examples)]
    check_span_bounds(steps, config.span)
    return Data(data.agent_config, examples, [*map(cut, data.heldout, limits)])
