"""The lookahead link writes the tokens that follow the LM head's, and merges a chunk of tokens into one input vector.

It is a function of one hidden state and the recent tokens, so it needs no KV cache. Its shapes are static and it never
reads a GPU's tensor on the host, so it can be part of a CUDA graph. Exports ship this file, so it imports only torch.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Embed = Callable[[Tensor], Tensor]  # The backbone's input embeddings: ids [n] become vectors [n, hidden].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
LONGEST_MATCH = 8  # N-gram lookup compares at most this many tokens.
HEAD_SIZE = 32
_OUTLIER = 8.0  # A standardised hidden state is clipped at this many standard deviations.


class Context(NamedTuple):
    """The link reads these from the token history at each query."""

    tokens: Tensor  # [queries, 2]: the last two tokens
    hints: Tensor  # [queries, 2]: what followed the latest and the earliest longest match, or -1 without a match
    match: Tensor  # [queries]: the length of that match


class Prediction(NamedTuple):
    """The link's distribution of the next token is a mixture of its vocabulary and copies of the two hints."""

    words: Tensor  # [queries, vocabulary + 1]: probabilities; the last class stands for every other token
    copies: Tensor  # [queries, 2]: the probability of copying each hint
    hints: Tensor  # [queries, 2]


def read_history(history: Tensor) -> Context:
    """Run n-gram lookup on `history` [rows, tokens], which is right-aligned and padded on the left with -1."""
    history = F.pad(history, (max(0, LONGEST_MATCH - history.size(1)), 0), value=-1)
    earlier = F.pad(history[:, :-1], (LONGEST_MATCH - 1, 0), value=-1)
    earlier = earlier.masked_fill(earlier < 0, -2)  # Padding must not match padding.
    differs = earlier.unfold(1, LONGEST_MATCH, 1) != history[:, None, -LONGEST_MATCH:]  # [rows, tokens - 1, n-gram]
    # A narrower integer type would do, but Inductor miscompiles it.
    ranks = torch.arange(1, LONGEST_MATCH + 1, dtype=torch.int32, device=history.device)
    lengths = LONGEST_MATCH - (differs * ranks).amax(-1)  # The last difference ends a match.
    match = lengths.amax(-1).long()
    longest, following = lengths == match[:, None], torch.arange(1, history.size(1), device=history.device)
    # `argmax` would find these places too, but the Inductor of torch 2.11 miscompiles it here.
    places = following.where(longest, 0).amax(-1), following.where(longest, len(following)).amin(-1)
    hints = history.gather(1, torch.stack(places, dim=1))
    return Context(history[:, -2:], hints.masked_fill(match[:, None] == 0, -1), match)


class _Standardise(nn.Module):
    """Shift and scale vectors by statistics that `LookaheadLink.initialise` measures and no optimizer changes."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(size))
        self.std = nn.Parameter(torch.ones(size))

    def forward(self, vectors: Tensor, inverse: bool = False) -> Tensor:
        """With `inverse`, the input is a difference of standardised vectors, and gets the original scale."""
        vectors = vectors.to(self.mean.dtype)
        return vectors * self.std if inverse else ((vectors - self.mean) / self.std).clamp(-_OUTLIER, _OUTLIER)


class _Block(nn.Module):
    """In this pre-norm transformer layer, the caller's `attend` decides which earlier tokens a query sees."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv_proj = _linear(width, 3 * width)
        self.o_proj = _linear(width, width, gain=0.2)
        self.gate_up_proj = _linear(width, 6 * width)
        self.down_proj = _linear(3 * width, width, gain=0.2)

    def forward(self, states: Tensor, attend: Attend) -> Tensor:
        query, key, value = self.qkv_proj(_norm(states)).unflatten(-1, (3, -1, HEAD_SIZE)).unbind(1)
        states = states + self.o_proj(attend(query, key, value).flatten(1))
        gate, up = self.gate_up_proj(_norm(states)).chunk(2, dim=-1)
        return states + self.down_proj(F.silu(gate) * up)


class Merger(nn.Module):
    """Compute what the earlier tokens of a chunk add to its last token's embedding. It starts as a decaying sum."""

    def __init__(self, hidden_size: int, max_chunk: int, width: int) -> None:
        super().__init__()
        self.shares = nn.Parameter((0.5 * 0.85 ** torch.arange(max_chunk - 1))[:, None].repeat(1, hidden_size))
        self.up_proj = _linear(max_chunk * hidden_size, 2 * width, gain=1.5)
        self.down_proj = _linear(2 * width, hidden_size, gain=0)

    def forward(self, embeddings: Tensor) -> Tensor:
        """`embeddings` [rows, max_chunk, hidden] are standardised, last token first, and zero past the chunk."""
        mixed = self.down_proj(F.silu(self.up_proj(embeddings.flatten(1))))
        return (embeddings[:, 1:] * self.shares).sum(1) + mixed


class LookaheadLink(nn.Module):
    """The link is a small transformer over one chunk, with n-gram hints and a reduced vocabulary, and a merger.

    The link writes the tokens in `vocabulary` and copies any other from the last `window` tokens, but it never writes a
    token in `reserved` (the anchors and stop tokens). A token in `closing` (the digits) ends a merged chunk.
    """

    def __init__(
        self,
        hidden_size: int,
        max_chunk: int,
        *,
        width: int,
        layers: int,
        window: int,
        vocabulary: Sequence[int],
        reserved: Sequence[int],
        closing: Sequence[int],
    ) -> None:
        super().__init__()
        self.max_chunk, self.window, self.heads = max_chunk, window, width // HEAD_SIZE
        self.embedding_stats, self.hidden_stats = _Standardise(hidden_size), _Standardise(hidden_size)
        self.input_proj = _linear(5 * hidden_size, width, gain=1.3)
        self.offset_embedding = nn.Embedding(max_chunk, width)
        self.match_embedding = nn.Embedding(LONGEST_MATCH + 1, width)
        nn.init.normal_(self.offset_embedding.weight, std=0.1)
        nn.init.normal_(self.match_embedding.weight, std=0.5)
        self.layers = nn.ModuleList(_Block(width) for _ in range(layers))
        self.output_proj = _linear(width, hidden_size)
        self.word_head = nn.Linear(hidden_size, len(vocabulary))
        self.copy_head = nn.Linear(width, 3)  # Its classes are "any other token" and the two hints.
        self.merger = Merger(hidden_size, max_chunk, width)

        # These tables are indexed by token id + 1. Their last row stands for all larger ids.
        ids = torch.arange(-1, max([*vocabulary, *reserved, *closing]) + 2)
        classes = torch.full_like(ids, len(vocabulary))
        classes[torch.tensor(vocabulary) + 1] = torch.arange(len(vocabulary))
        self.vocabulary: Tensor
        self.classes: Tensor
        self.is_reserved: Tensor
        self.is_closing: Tensor
        self.register_buffer("vocabulary", torch.tensor(vocabulary), persistent=False)
        self.register_buffer("classes", classes, persistent=False)
        self.register_buffer("is_reserved", torch.isin(ids, torch.tensor([-1, *reserved])), persistent=False)
        self.register_buffer("is_closing", torch.isin(ids, torch.tensor(closing, dtype=ids.dtype)), persistent=False)

    @torch.no_grad()
    def initialise(self, embed: Embed, hidden: Tensor) -> None:
        """Fit a new link to its backbone, given a sample of hidden states [n, hidden]."""
        embeddings, hidden = embed(self.vocabulary).float(), hidden.float()
        self.embedding_stats.mean.copy_(embeddings.mean(0))
        self.embedding_stats.std.fill_((embeddings - embeddings.mean(0)).square().mean().sqrt() + 1e-6)
        self.hidden_stats.mean.copy_(hidden.mean(0))
        self.hidden_stats.std.copy_(hidden.std(0, correction=0) + 1e-3)
        self.word_head.weight.copy_(self.embedding_stats(embeddings))
        self.word_head.bias.zero_()

    def train_parts(self, *, drafter: bool, merger: bool) -> None:
        """Choose which parts learn. The drafter is the part that writes tokens."""
        self.requires_grad_(drafter)
        self.merger.requires_grad_(merger)
        self.embedding_stats.requires_grad_(False)
        self.hidden_stats.requires_grad_(False)

    def forward(self, embed: Embed, hidden: Tensor, context: Context, offsets: Tensor) -> Prediction:
        """Predict the token after each of a run of known tokens, all at once, as training does.

        `offsets` [queries] are the tokens' places in their chunks, and each row of `hidden` [queries, hidden] is the
        state from which the LM head chose that chunk's first token.
        """
        distances = torch.arange(self.max_chunk, device=offsets.device)
        rows = (torch.arange(len(offsets), device=offsets.device)[:, None] - distances).clamp(min=0)
        outside = distances > offsets[:, None]  # [queries, max_chunk]

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = (part.index_select(0, rows.flatten()).unflatten(0, rows.shape) for part in (key, value))
            return _attention(query, keys, values, outside)

        return self._predict(embed, hidden, context, offsets, attend)

    def probability(self, prediction: Prediction, tokens: Tensor, count_other: bool = False) -> Tensor:
        """Return the probability of writing each of `tokens` [queries, n].

        With `count_other`, a token that the link cannot write gets the probability of the class for all such tokens.
        """
        classes = _look_up(self.classes, tokens)
        is_hint = (tokens[..., None] == prediction.hints[:, None]) & (prediction.hints[:, None] >= 0)
        counts = classes < len(self.vocabulary)
        if count_other:
            counts = counts | ~is_hint.any(-1)
        return prediction.words.gather(1, classes) * counts + (prediction.copies[:, None] * is_hint).sum(-1)

    def best(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        """Return the likeliest token that the link can write, and its probability, each [queries]."""
        word = self.vocabulary[prediction.words[:, :-1].argmax(-1, keepdim=True)]
        candidates = torch.cat([word, torch.where(prediction.hints < 0, word, prediction.hints)], dim=1)
        confidence, choice = self.probability(prediction, candidates).max(-1, keepdim=True)
        return candidates.gather(1, choice)[:, 0], confidence[:, 0].clamp(max=1 - 1e-6)  # So 1 merges nothing.

    def closes(self, tokens: Tensor) -> Tensor:
        """Tell for each token whether it ends a merged chunk."""
        return _look_up(self.is_closing, tokens)

    def steps(self, embed: Embed, hidden: Tensor, history: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the link's next tokens [rows] and their probabilities [rows], for up to `max_chunk - 1` steps.

        `history` [rows, tokens] ends with the token that the LM head chose from `hidden` [rows, hidden]. It may be
        narrower than `window` if no row has more tokens.
        """
        earlier = self.input_proj.weight.new_zeros(len(hidden), 0, len(self.layers), 2, self.heads, HEAD_SIZE)
        for offset in range(self.max_chunk - 1):
            history, offsets = history[:, -self.window :], torch.full_like(history[:, 0], offset)
            token, confidence, entry = self.step(embed, hidden, history, offsets, earlier)
            yield token, confidence
            history, earlier = torch.cat([history, token[:, None]], dim=1), torch.cat([earlier, entry[:, None]], dim=1)

    def step(
        self, embed: Embed, hidden: Tensor, history: Tensor, offsets: Tensor, earlier: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Write one token. Return it and its probability, each [rows], and this step's entry for `earlier`.

        `earlier` [rows, n, layers, 2, heads, size] has the keys and values of the chunk's first `offsets` steps, and
        may be padded after them.
        """
        entries: list[Tensor] = []
        padding = torch.arange(1 + earlier.size(1), device=offsets.device) > offsets[:, None]

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            entries.append(torch.stack([key, value], dim=1))
            if not earlier.size(1):
                return value
            keys, values = torch.cat([entries[-1][:, None], earlier[:, :, len(entries) - 1]], dim=1).unbind(2)
            return _attention(query, keys, values, padding)

        token, confidence = self.best(self._predict(embed, hidden, read_history(history), offsets, attend))
        return token, confidence, torch.stack(entries, dim=1)

    def draft(self, embed: Embed, hidden: Tensor, history: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Return the first `steps` results of `steps` as tokens [rows, steps] and probabilities [rows, steps]."""
        tokens, confidences = zip(*itertools.islice(self.steps(embed, hidden, history), steps), strict=True)
        return torch.stack(tokens, dim=1), torch.stack(confidences, dim=1)

    def think(self, embed: Embed, hidden: Tensor, history: Tensor, confidence: Tensor) -> tuple[Tensor, Tensor]:
        """Take one merged step. Return the chunk [rows, max_chunk], padded with -1, and its vector [rows, hidden].

        The chunk starts with the last token of `history`, and grows while the link reaches `confidence` [rows].
        """
        tokens, steps = [history[:, -1]], self.steps(embed, hidden, history)
        for _ in range(self.max_chunk - 1):
            growing = (tokens[-1] >= 0) & ~self.closes(tokens[-1])
            if hidden.is_cpu and not torch.compiler.is_compiling() and not growing.any():
                break  # A GPU would have to stop for this answer, so it runs every step.
            token, probability = next(steps)
            tokens.append(torch.where(growing & (probability >= confidence), token, -1))
        chunk = F.pad(torch.stack(tokens, dim=1), (0, self.max_chunk - len(tokens)), value=-1)
        return chunk, self.merge(embed, chunk)

    def merge(self, embed: Embed, chunk: Tensor) -> Tensor:
        """Turn chunks [rows, max_chunk], padded with -1, into vectors [rows, hidden]. One token is its embedding."""
        places = (chunk >= 0).sum(1, keepdim=True) - 1 - torch.arange(self.max_chunk, device=chunk.device)
        embeddings = _embedded(embed, chunk.gather(1, places.clamp(min=0)))  # [rows, max_chunk, hidden], last first
        present = (places >= 0)[..., None]
        change = self.embedding_stats(self.merger(self.embedding_stats(embeddings) * present), inverse=True)
        return embeddings[:, 0] + (change * present[:, 1]).to(embeddings.dtype)

    def _predict(self, embed: Embed, hidden: Tensor, context: Context, offsets: Tensor, attend: Attend) -> Prediction:
        tokens = torch.cat([context.tokens, context.hints], dim=1)
        embeddings = self.embedding_stats(_embedded(embed, tokens).detach()) * (tokens >= 0)[..., None]
        states = self.input_proj(torch.cat([embeddings.flatten(1), self.hidden_stats(hidden)], dim=1))
        states = states + self.offset_embedding(offsets) + self.match_embedding(context.match)
        for layer in self.layers:
            states = layer(states, attend)
        states = _norm(states)
        words = self.word_head(self.output_proj(states) * hidden.size(1) ** -0.5)
        hints = context.hints.masked_fill(_look_up(self.is_reserved, context.hints), -1)
        copies = self.copy_head(states).masked_fill(F.pad(hints < 0, (1, 0)), -torch.inf)
        probabilities = torch.cat([words, copies], dim=1).softmax(-1, dtype=torch.float32)
        return Prediction(probabilities[:, :-2], probabilities[:, -2:], hints)


def _attention(query: Tensor, keys: Tensor, values: Tensor, masked: Tensor) -> Tensor:
    """Attend from `query` [rows, heads, size] to its own `keys` [rows, n, heads, size], but for `masked` [rows, n]."""
    scores = (query[:, None] * keys).sum(-1, keepdim=True) * HEAD_SIZE**-0.5
    scores = scores.masked_fill(masked[..., None, None], -torch.inf)
    return (scores.softmax(1).to(values.dtype) * values).sum(1)


def _embedded(embed: Embed, tokens: Tensor) -> Tensor:
    return embed(tokens.clamp(min=0).flatten()).unflatten(0, tokens.shape)


def _look_up(table: Tensor, tokens: Tensor) -> Tensor:
    return table[(tokens + 1).clamp(max=len(table) - 1)]


def _norm(states: Tensor) -> Tensor:
    return F.rms_norm(states, states.shape[-1:], eps=1e-5)


def _linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer
