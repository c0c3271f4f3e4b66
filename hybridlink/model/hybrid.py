"""A `HybridModel` is a causal LM with its link."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hybridlink.episode import Episode
from hybridlink.model.agent_config import AgentConfig, Link
from hybridlink.model.attention import Packed, Plan, Shared
from hybridlink.model.backbone import (
    cache_obstacle,
    context_length,
    enable_packing,
    packed_positions,
    run_packed,
    sequence_states,
)
from hybridlink.model.head import Head, RowLoss, complement
from hybridlink.model.layout import Layout, Slot, lay_out
from hybridlink.model.links.lookahead import LookaheadLink
from hybridlink.model.links.paper import HybridLink, LatentDecoder, offset_signs
from hybridlink.model.renderer import Renderer, configured_stops

T = TypeVar("T")
_WORTH_SHARING = 0.9  # Prefixes are shared if at most this share of the positions is then left.


class Embedder(nn.Module):
    """This gives the backbone's input embeddings, scaled as the backbone scales them."""

    def __init__(self, table: Any, anchors: Sequence[int]) -> None:
        super().__init__()
        self.table = table
        self.anchors = anchors
        self.anchor_shift: nn.Parameter | None = None

    def forward(self, ids: Tensor) -> Tensor:
        embeddings = self.table(ids)
        if self.anchor_shift is None:
            return embeddings
        is_anchor = torch.stack([ids == anchor for anchor in self.anchors], dim=1)
        shift = is_anchor.to(self.anchor_shift.dtype) @ self.anchor_shift * getattr(self.table, "embed_scale", 1.0)
        return embeddings + shift.to(embeddings.dtype)


class HybridModel(nn.Module):
    """`link` and `agent_config` are None for a model that HybridSFT has not touched."""

    def __init__(self, backbone: Any, tokenizer: Any, link: Link | None, agent_config: AgentConfig | None) -> None:
        super().__init__()
        self.backbone = backbone
        self.link = link
        self.agent_config = agent_config
        self.config = backbone.config
        self.generation_config = backbone.generation_config
        self.renderer = Renderer(tokenizer, configured_stops(self.config, self.generation_config))
        self.embedder = Embedder(backbone.get_input_embeddings(), self.renderer.anchors)
        self.head = Head(backbone, self.renderer)
        self.max_context = context_length(self.config)
        self.tied = self.head.weight is self.embedder.table.weight
        self.eval()
        self.packs = enable_packing(backbone, self.head.logits)
        self.shares_prefixes = self.packs and not cache_obstacle(self.config)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def lookahead(self) -> LookaheadLink | None:
        return self.link if isinstance(self.link, LookaheadLink) else None

    @property
    def paper_link(self) -> HybridLink:
        assert isinstance(self.link, HybridLink)
        return self.link

    def forward(self, objective: Callable[..., T], *arguments: Any) -> T:
        """Compute a loss. It has to happen inside `forward`, which DDP, DeepSpeed and autocast wrap."""
        return objective(self, *arguments)

    def lay_out(self, episodes: Sequence[Episode]) -> Layout:
        return lay_out(episodes, self.renderer.end_latent, self.device)

    def embed(self, ids: Tensor, latents: Tensor | None = None) -> Tensor:
        """Return input embeddings [positions, hidden], with `latents` [steps, hidden] where an id is -1."""
        embeddings = self.embedder(ids.clamp(min=0))
        if latents is None:
            return embeddings
        places = (ids < 0).nonzero_static(size=len(latents))[:, 0]  # A mask would make the host wait.
        return embeddings.index_put((places,), latents.to(embeddings))

    def embed_chunks(self, chunks: Sequence[list[int]]) -> Tensor:
        """Return the input vector of each chunk [chunks, hidden]. A chunk of one token is that token's embedding.

        The lookahead link's merger makes them. For the paper's link they are `Σ s_j ⊙ E[x_j] / √n`, with fixed signs
        `s_j` that keep the tokens' order.
        """
        if self.lookahead:
            return self.lookahead.merge(self.embedder, self.padded(chunks, self.lookahead.max_chunk))
        ids = self.padded(chunks, max(map(len, chunks), default=1))
        vectors = self.embedder(ids.clamp(min=0).flatten()).unflatten(0, ids.shape)
        weights = (ids >= 0) / (ids >= 0).sum(1, keepdim=True).sqrt()
        signs = offset_signs(ids.size(1), vectors.size(2)).to(self.device, non_blocking=True)
        return (vectors * signs * weights[..., None]).sum(1).to(vectors.dtype)

    def padded(self, chunks: Sequence[list[int]], size: int) -> Tensor:
        """Return the ids as [chunks, size], cut or filled up with -1."""
        rows = [[*chunk, *[-1] * size][:size] for chunk in chunks]
        return torch.tensor(rows, dtype=torch.long).to(self.device, non_blocking=True).view(len(rows), size)

    def think(self, hidden: Tensor) -> Tensor:
        """Take one step of the paper's link, and return the inputs that follow `hidden` [rows, hidden]."""
        return self.paper_link(hidden).to(self.head.weight.dtype)

    def token_directions(self) -> Tensor:
        """Return unit-length input embeddings [vocabulary, hidden], which give a latent vector's nearest token."""
        return F.normalize(self.embedder(torch.arange(self.renderer.size, device=self.device)), dim=-1)

    def hidden(self, embeddings: Tensor, lengths: list[int]) -> Tensor:
        """Return the last hidden states [positions, hidden] of whole sequences laid end to end."""
        return sequence_states(self.backbone, embeddings, lengths, self.packs)

    def hidden_of(self, layout: Layout, inputs: Tensor | None = None) -> Tensor:
        """Return the last hidden states of a layout. A prefix that episodes share, such as a prompt, runs once.

        `inputs` replace the layout's embeddings, from which they may differ at latent steps only.
        """
        embeddings = self.embed(layout.ids, layout.latents) if inputs is None else inputs
        if not self.shares_prefixes or len(layout.lengths) == 1:
            return self.hidden(embeddings, layout.lengths)
        firsts = layout.first_occurrences(thoughts_differ=inputs is not None)
        kept, source = map(layout.upload, np.unique(firsts, return_inverse=True))
        if len(kept) > _WORTH_SHARING * len(source):
            return self.hidden(embeddings, layout.lengths)
        plan = Shared(Packed(layout.lengths, embeddings.device), source, kept)
        positions = packed_positions(layout.lengths, kept.device)[kept]
        return self.run(embeddings[kept], positions, plan).index_select(0, source)

    def run(self, embeddings: Tensor, positions: Tensor, plan: Plan) -> Tensor:
        return run_packed(self.backbone, embeddings, positions, plan)

    def with_chunks(self, layout: Layout) -> Tensor:
        """Return the input embeddings [positions, hidden], with each latent step's vector computed from its tokens."""
        embeddings = self.embed(layout.ids)
        return embeddings.index_put((layout.where(Slot.THOUGHT),), self.embed_chunks(layout.chunks).to(embeddings))

    def replay_states(self, layout: Layout) -> Tensor:
        """Return the hidden states of recorded episodes. Merged thoughts are merged again, with a gradient."""
        return self.hidden_of(layout, self.with_chunks(layout) if self.lookahead else None)

    def replay(
        self, layout: Layout, temperature: float, hidden: Tensor | None = None, loss: RowLoss | None = None
    ) -> Tensor:
        """Return the log-prob of all that was sampled, under the recorded logit masks, or the `loss` of those."""
        hidden = self.replay_states(layout) if hidden is None else hidden
        chosen = layout.upload(np.flatnonzero(layout.host_sampled))
        if self.lookahead:
            first_tokens = self.padded(layout.chunks, 1)[:, 0]
            targets = layout.ids.index_put((layout.where(Slot.THOUGHT),), first_tokens)[chosen]
            return self.head(hidden[chosen - 1], targets, layout.logit_mask[chosen], temperature, loss=loss)
        went_on = layout.slots[chosen] == Slot.THOUGHT  # There the choice was not to exit.
        targets = layout.ids[chosen].masked_fill(went_on, self.renderer.end_latent)
        inputs = (hidden[chosen - 1], targets, layout.logit_mask[chosen], temperature)

        def of_choices(logprobs: Tensor, part: slice) -> Tensor:
            logprobs = torch.where(went_on[part], complement(logprobs), logprobs)
            return loss(logprobs, part) if loss else logprobs

        return self.head(*inputs, loss=of_choices) if loss else of_choices(self.head(*inputs), slice(None))

    def adopt(self, agent_config: AgentConfig) -> None:
        """Take the config of a new SFT stage. The parts of the link that no longer fit it start afresh."""
        assert self.agent_config is not None
        old, like = self.agent_config, self.head.weight
        resized = agent_config.tokens_per_thought != old.tokens_per_thought
        if agent_config.lookahead != old.lookahead or (resized and old.lookahead):
            self.link = agent_config.new_link(like.size(1)).to(like)
        elif resized:
            tokens = agent_config.tokens_per_thought
            self.paper_link.reader = LatentDecoder(like.size(1), tokens).to(like) if tokens > 1 else None
        self.agent_config = agent_config

    def train_only_anchor_rows(self) -> None:
        """Freeze the embeddings and the head. The anchors' rows learn through a shift, added to them on saving."""
        for parameter in (*self.embedder.parameters(), *self.head.parameters()):
            parameter.requires_grad_(False)
        zeros = torch.zeros(len(self.renderer.anchors), self.head.weight.size(1), device=self.device)
        self.embedder.anchor_shift = nn.Parameter(zeros)
        self.head.anchor_shift = self.embedder.anchor_shift if self.tied else nn.Parameter(zeros.clone())

    def add_model_tags(self, tags: list[str]) -> None:
        """TRL's trainer calls this on whatever it trains."""
        self.backbone.add_model_tags(tags)
