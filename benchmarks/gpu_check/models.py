"""Qwen3s with random weights that write text and take latent steps in turn, and a tokenizer for them.

The back ends are timed as they ship, so the script has to be in the weights. A few dimensions of the residual stream
hold a countdown. Each token has a state, which its embedding marks there. The first MLP reads that mark, and writes a
penalty on every state that may not come next, which the tied LM head applies. So a word of state k is followed by any
word of state k - 1, and `<latent>` is the one token of state 0. All else is random, and picks among the allowed words.
"""

from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from benchmarks.gpu_check.scale import SPECIAL, Shape, word
from hybridlink.model.link import HybridLink

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)
_PENALTY = 50  # in logits, roughly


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
    """The head never ends a span. `updated` gives other random weights, whose head ends one as soon as it may."""
    config = make_config(shape)
    torch.manual_seed(updated)
    with device:
        backbone, link = AutoModelForCausalLM.from_config(config, dtype=dtype), HybridLink(shape.width).to(dtype)
        _write_countdown(backbone.model, link, shape, exits=updated)
    return backbone.eval().requires_grad_(False), link.requires_grad_(False)


def _write_countdown(model: Any, link: HybridLink, shape: Shape, exits: bool) -> None:
    least, most = shape.stretch
    other, end_latent, thinking = most, most + 1, most + 2  # the states beyond the words'
    count = most + 3
    states = torch.full((shape.vocabulary,), other)
    words = shape.word_ids
    states[words.start : words.stop] = 1 + torch.arange(len(words)) % (most - 1)
    states[shape.id_of("<latent>")], states[shape.id_of("</latent>")] = 0, end_latent

    allowed = torch.zeros(count, count)  # [state, next state]
    allowed[range(1, most), range(most - 1)] = 1
    allowed[[0, other, end_latent], least - 1 : most] = 1
    allowed[thinking, end_latent if exits else 1] = 1

    marks = torch.diag(1 - 2.0 * (torch.arange(count) % 2))  # with signs in turn, so that LayerNorm finds no mean
    table = model.embed_tokens.weight
    table[:, :count] = 0
    table /= table.norm(dim=1, keepdim=True)
    table[:, :count] = marks[states]

    for layer in model.layers:
        layer.self_attn.o_proj.weight[:count] = layer.mlp.down_proj.weight[:count] = 0
    first = model.layers[0]
    first.self_attn.o_proj.weight.zero_()  # so that its MLP meets the mark at a known size
    size = (shape.width / 2) ** 0.5
    for projection, gain in ((first.mlp.gate_proj, 8), (first.mlp.up_proj, 1 / 8)):  # SiLU(8) / 8 is 1
        projection.weight[:count] = 0
        projection.weight[:count, :count] = marks * gain / size
    first.mlp.down_proj.weight[:count, :count] = marks @ (allowed - 1 - torch.eye(count)).T
    model.norm.weight[:count] = _PENALTY * shape.layers**0.5  # the residual stream grows with the root of the depth

    link.post_ln.weight[:] = 2 / shape.width**0.5  # any larger, and the rest of a latent could drown its mark
    link.post_ln.weight[:count] = 0
    link.post_ln.bias[:count] = marks[thinking]
