"""HybridSFT and HybridRL cut written tokens into chunks here, and compute the lookahead link's loss.

No rule cuts the chunks. A token joins its chunk if the link predicts it with enough confidence, as in generation, so
the chunks that generation made are a fixed point of `cut`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hybridlink.episode import Episode, Text, Thought
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.layout import Layout, Slot
from hybridlink.model.links.lookahead import Context, LookaheadLink, Prediction, read_history

_GIVEN, _TEXT, _THOUGHT = range(3)
_LOOKUPS = 4096  # N-gram lookup takes this many histories at a time, which bounds its memory.


@dataclass(frozen=True)
class Written:
    """These are the tokens that the model wrote in some episodes, end to end, with those inside thoughts spelt out.

    Every tensor has one row for each such token.
    """

    ids: Tensor
    in_thought: Tensor
    may_join: Tensor  # The token continues the text or the thought of the token before it.
    joins: Tensor  # The episode records the token as part of the chunk before it.
    context: Context  # The link reads this when the token is the last one written.

    @classmethod
    def of(cls, model: HybridModel, episodes: Sequence[Episode]) -> "Written":
        rows: list[tuple[int, int, bool, int]] = []  # Each has an id, a kind, `joins` and where its episode starts.
        for episode in episodes:
            start = len(rows)
            for part in episode.segments:
                if isinstance(part, Thought):
                    chunks = part.chunk_ids
                    rows += [(token, _THOUGHT, at > 0, start) for chunk in chunks for at, token in enumerate(chunk)]
                    rows += [(model.renderer.end_latent, _TEXT, False, start)] * part.closed
                else:
                    rows += [(token, _TEXT if isinstance(part, Text) else _GIVEN, False, start) for token in part.ids]
        table = np.array(rows, np.int64).T
        places = np.flatnonzero(table[1] != _GIVEN)
        kinds, starts = table[1, places], table[3, places]
        window = min(_link(model).window, int((places - starts).max(initial=0)) + 1)
        on_host = np.stack([places, starts, kinds == _THOUGHT, kinds == table[1, places - 1], table[2, places]])
        ids, columns = (torch.from_numpy(part).to(model.device, non_blocking=True) for part in (table[0], on_host))

        contexts = []
        for own, first in zip(columns[0].split(_LOOKUPS), columns[1].split(_LOOKUPS), strict=True):
            earlier = own[:, None] + torch.arange(1 - window, 1, device=model.device)
            contexts.append(read_history(ids[earlier.clamp(min=0)].masked_fill(earlier < first[:, None], -1)))
        context = Context(*map(torch.cat, zip(*contexts, strict=True)))
        return cls(ids[columns[0]], columns[2].bool(), columns[3].bool(), columns[4].bool(), context)


def written_tokens(episode: Episode) -> int:
    """Count the rows that `Written` has for this episode."""
    return episode.text_tokens + sum(len(thought.ids) for thought in episode.of_type(Thought))


def chunk_offsets(model: HybridModel, joins: Tensor) -> Tensor:
    """Return each token's place in its chunk. A chunk that would be too long is split."""
    places = torch.arange(len(joins), device=joins.device)
    return (places - places.masked_fill(joins, 0).cummax(0).values) % _link(model).max_chunk


@torch.no_grad()
def cut(model: HybridModel, written: Written, states: Tensor, offsets: Tensor, confidence: Tensor | float) -> Tensor:
    """Return new offsets, from what the link predicts within the chunks that `offsets` describe.

    `states` [tokens, hidden] are the states from which the LM head chooses each token, and `confidence` is one number
    or one for each token.
    """
    link = _link(model)
    tokens, probabilities = link.best(_predict(model, written, states, offsets))
    goes_on = (tokens == written.ids.roll(-1)) & (probabilities >= confidence)
    goes_on &= ~(written.in_thought & link.closes(written.ids))
    return chunk_offsets(model, goes_on.roll(1) & written.may_join)


def with_chunks(episodes: Sequence[Episode], written: Written, offsets: Tensor) -> list[Episode]:
    """Return the episodes with their thoughts cut at `offsets`. This waits for the device."""
    starts = (offsets[written.in_thought] == 0).cpu().numpy()
    rechunked, place = [], 0
    for episode in episodes:
        segments = [*episode.segments]
        for index, part in enumerate(segments):
            if isinstance(part, Thought):
                own, place = starts[place : place + len(part.ids)], place + len(part.ids)
                sizes = np.diff(np.flatnonzero(own), append=len(own)).tolist()
                segments[index] = replace(part, latents=None, chunks=sizes)
        rechunked.append(Episode(segments, episode.end))
    return rechunked


def token_states(layout: Layout, hidden: Tensor, written: Written, offsets: Tensor) -> Tensor:
    """From the layout's `hidden`, pick the state before each written token, or before its chunk if it was merged."""
    has_position = ~written.in_thought | (offsets == 0)
    return hidden[layout.where(Slot.CHOSEN, Slot.THOUGHT, Slot.EXIT)[has_position.cumsum(0) - 1] - 1]


def link_loss(
    model: HybridModel, written: Written, states: Tensor, offsets: Tensor, targets: Tensor, weights: Tensor
) -> Tensor:
    """Return the link's summed cross-entropy to distributions that have `weights` on `targets` [tokens, n]."""
    link = _link(model)
    probabilities = link.probability(_predict(model, written, states, offsets), targets.roll(-1, 0), count_other=True)
    # The link is asked at a span's last token too. If it were sure of a next word there, it would write past the exit.
    follows = written.may_join | (written.ids == model.renderer.end_latent)
    asked = follows.roll(-1) & (offsets < link.max_chunk - 1)
    return -((probabilities + 1e-9).log() * weights.roll(-1, 0) * asked[:, None]).sum()


def _predict(model: HybridModel, written: Written, states: Tensor, offsets: Tensor) -> Prediction:
    firsts = torch.arange(len(offsets), device=offsets.device) - offsets
    return _link(model)(model.embedder, states.index_select(0, firsts), written.context, offsets)


def _link(model: HybridModel) -> LookaheadLink:
    assert model.lookahead is not None
    return model.lookahead
