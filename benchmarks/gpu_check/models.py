"""These Qwen3s have random weights with a script written into them, so that the back ends are timed as they ship.

Each token has a state, which its embedding marks in a few dimensions of the residual stream. The first MLP reads that
mark, and writes a penalty on every state that may not come next, which the tied LM head applies. All else is random,
and picks among the allowed words. There are two scripts:

- In the countdown, text and latent steps take turns. A word of state k is followed by any word of state k - 1, and
  `<latent>` is the one token of state 0.
- In the cycle, the states go round and each has two words. So n-gram lookup guesses about every second token, which is
  about what it does on a real model's reasoning.
"""

from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from benchmarks.gpu_check.scale import SPECIAL, Shape, word
from hybridlink.config.generation import Span
from hybridlink.model.agent_config import AgentConfig, LookaheadConfig
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.links.paper import HybridLink

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)
_PENALTY = 50  # A token that may not come next loses roughly this much of its logit.
CYCLE = 16  # The cycle has this many states. Its words are the first twice as many.


def make_tokenizer(shape: Shape) -> Any:
    words = (word(number).replace(" ", "Ġ") for number in range(len(shape.word_ids)))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=_TEMPLATE
    )


def make_config(shape: Shape) -> Any:
    return Qwen3Config(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.mlp,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        tie_word_embeddings=True,
        initializer_range=shape.width**-0.5,
        eos_token_id=shape.id_of("<|im_end|>"),
    )


@torch.no_grad()
def make_model(shape: Shape, device: torch.device, dtype: torch.dtype, updated: bool = False) -> tuple[Any, HybridLink]:
    """Make the countdown model, whose head never ends a span.

    `updated` gives other random weights, whose head ends a span as soon as it may.
    """
    config = make_config(shape)
    torch.manual_seed(updated)
    with device:
        backbone, link = AutoModelForCausalLM.from_config(config, dtype=dtype), HybridLink(shape.width).to(dtype)
        _write_countdown(backbone.model, link, shape, exits=updated)
    return backbone.eval().requires_grad_(False), link.requires_grad_(False)


def _write_countdown(model: Any, link: HybridLink, shape: Shape, exits: bool) -> None:
    least, most = shape.stretch
    other, end_latent, thinking = most, most + 1, most + 2  # These states come after the words'.
    count = most + 3
    states = torch.full((shape.vocabulary,), other)
    words = shape.word_ids
    states[words.start : words.stop] = 1 + torch.arange(len(words)) % (most - 1)
    states[shape.id_of("<latent>")], states[shape.id_of("</latent>")] = 0, end_latent

    allowed = torch.zeros(count, count)  # [state, next state]
    allowed[range(1, most), range(most - 1)] = 1
    allowed[[0, other, end_latent], least - 1 : most] = 1
    allowed[thinking, end_latent if exits else 1] = 1
    marks = _write_script(model, shape, states, allowed)

    link.post_ln.weight[:] = 2 / shape.width**0.5  # If it were larger, the rest of a latent could drown its mark.
    link.post_ln.weight[:count] = 0
    link.post_ln.bias[:count] = marks[thinking]


@torch.no_grad()
def make_cycle_model(shape: Shape, device: torch.device, dtype: torch.dtype) -> HybridModel:
    """Make the cycle model. After `<think>` it opens a span that never ends, or writes text if it may not.

    Its lookahead link has the default size and does all its work, but always copies what n-gram lookup proposes. The
    words of every second state end a chunk, so a merged thought has two tokens.
    """
    latent, think, other = range(CYCLE, CYCLE + 3)
    torch.manual_seed(0)
    with device:
        backbone = AutoModelForCausalLM.from_config(make_config(shape), dtype=dtype)
        states, words = torch.full((shape.vocabulary,), other), shape.word_ids
        states[words.start : words.start + 2 * CYCLE] = torch.arange(2 * CYCLE) // 2
        states[shape.id_of("<latent>")], states[shape.id_of("<think>")] = latent, think
        allowed = torch.zeros(CYCLE + 3, CYCLE + 3)
        allowed[range(CYCLE), [*range(1, CYCLE), 0]] = allowed[[latent, other], 0] = allowed[think, latent] = 1
        allowed[think, 0] = 0.5
        _write_script(backbone.model, shape, states, allowed)
    vocabulary = tuple(words[:8192])
    lookahead = LookaheadConfig(
        width=min(1024, shape.width),
        layers=2,
        vocabulary=vocabulary,
        reserved=tuple(map(shape.id_of, SPECIAL)),
        closing=tuple(token for index, token in enumerate(vocabulary) if index >= 2 * CYCLE or index // 2 % 2),
    )
    span = Span(min_steps=1, max_steps=0)
    agent_config = AgentConfig(lookahead=lookahead, tokens_per_thought=8, confidence=0, span=span, system_prompt="")
    model = HybridModel(
        backbone, make_tokenizer(shape), agent_config.new_link(shape.width).to(device, dtype), agent_config
    )
    assert model.lookahead
    model.lookahead.copy_head.bias[1:] = torch.tensor([40, 20])  # These are the latest and the earliest match.
    model.lookahead.merger.shares.zero_()  # A chunk's vector is then its last token's embedding, with that one's mark.
    return model.requires_grad_(False)


def _write_script(model: Any, shape: Shape, states: Tensor, allowed: Tensor) -> Tensor:
    """Write the tokens' `states` [vocabulary] and `allowed` [state, next state]. Return the marks [state, states]."""
    count = len(allowed)
    marks = torch.diag(1 - 2.0 * (torch.arange(count) % 2))  # The signs alternate, so that LayerNorm finds no mean.
    table = model.embed_tokens.weight
    table[:, :count] = 0
    table /= table.norm(dim=1, keepdim=True)
    table[:, :count] = marks[states]

    for layer in model.layers:
        layer.self_attn.o_proj.weight[:count] = layer.mlp.down_proj.weight[:count] = 0
    first = model.layers[0]
    first.self_attn.o_proj.weight.zero_()  # Its MLP then meets the mark at a known size.
    size = (shape.width / 2) ** 0.5
    for projection, gain in ((first.mlp.gate_proj, 8), (first.mlp.up_proj, 1 / 8)):  # SiLU(8) / 8 is 1.
        projection.weight[:count] = 0
        projection.weight[:count, :count] = marks * gain / size
    first.mlp.down_proj.weight[:count, :count] = marks @ (allowed - 1 - torch.eye(count)).T
    model.norm.weight[:count] = _PENALTY * shape.layers**0.5  # The residual stream grows with the depth's root.
    return marks
