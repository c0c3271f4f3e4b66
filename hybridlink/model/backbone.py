"""These functions load and measure transformers' causal LMs, and run them on packed rows, for every architecture."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Mxfp4Config
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from hybridlink.errors import InputError
from hybridlink.model import long_rope, recurrent
from hybridlink.model.attention import IMPLEMENTATION, Packed, Plan

_WITHOUT_ATTENTION = {"linear_attention", "conv", "moe", "mlp"}
_PACKABLE = {"full_attention", "sliding_attention", "hybrid", *_WITHOUT_ATTENTION}


def context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 30


def attention_shapes(config: Any) -> list[tuple[int, int, int]]:
    """Return the query heads, key-value heads and head width of each layer that has attention."""
    config = config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return [
        (
            layer.num_attention_heads,
            getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads,
            getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads,
        )
        for layer, kind in zip(config.per_layer_config, kinds, strict=False)
        if kind not in _WITHOUT_ATTENTION
    ]


def bytes_per_position(config: Any, dtype: torch.dtype) -> int:
    """Return the size of one position's keys and values. Without attention, a nominal 1 KiB bounds the page tables."""
    return 2 * sum(heads * width for _, heads, width in attention_shapes(config)) * dtype.itemsize or 1024


def cache_obstacle(config: Any) -> str | None:
    """Return why this model's cache cannot be cut, rolled back or continued by another sequence, or None if it can."""
    if recurrent.is_recurrent(config):
        return "this model's recurrent layers keep one state for the whole sequence"
    if limit := long_rope.short_context(config):
        return f"this model's LongRoPE changes all of a sequence's keys when it outgrows {limit} positions"
    return None


def check_supported(config: Any) -> None:
    if getattr(config.get_text_config(), "hidden_size_per_layer_input", None):
        raise InputError(
            f"this {config.model_type} model is not supported: it looks up an input for each layer by token id "
            "(hidden_size_per_layer_input), and a latent step has no id. Gemma 4's larger sizes do without that"
        )


def load_backbone(folder: Path, config: Any, dtype: Any) -> tuple[Any, dict[str, Any]]:
    """Return the model on the CPU, and transformers' report of missing and unexpected weights."""
    unset_hf_deepspeed_config()  # During a ZeRO-3 run, transformers would otherwise shard what it loads here.
    packed_experts = (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"
    return AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        # Only the eager kernel applies a soft cap, and it is the reference for our own.
        attn_implementation="eager" if getattr(config, "attn_logit_softcapping", None) else None,
        quantization_config=Mxfp4Config(dequantize=True) if packed_experts else None,  # MXFP4 kernels cannot train.
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )


def packed_positions(lengths: list[int], device: torch.device) -> Tensor:
    return torch.cat([torch.arange(length) for length in lengths]).to(device, non_blocking=True)


def run_packed(backbone: Any, embeddings: Tensor, positions: Tensor, plan: Plan, **layer_arguments: Any) -> Tensor:
    """Return the last hidden states [positions, hidden] of one row, whose attention `plan` computes."""
    output = backbone.base_model(
        inputs_embeds=embeddings[None], position_ids=positions[None], use_cache=False, plan=plan, **layer_arguments
    )
    return output.last_hidden_state[0]


def sequence_states(backbone: Any, embeddings: Tensor, lengths: list[int], packs: bool) -> Tensor:
    """Return the last hidden states [positions, hidden] of whole sequences that are laid end to end."""
    device = embeddings.device
    # ZeRO-3 gathers weights at each call of a module, so all ranks have to make the same number of calls.
    lockstep = hasattr(backbone.get_output_embeddings().weight, "ds_id")
    if not packs:
        rows = embeddings.split(lengths)
        batches = [nn.utils.rnn.pad_sequence([*rows], batch_first=True)] if lockstep else [row[None] for row in rows]
        outputs = [backbone.base_model(inputs_embeds=batch, use_cache=False).last_hidden_state for batch in batches]
        padded = (row for output in outputs for row in output)
        return torch.cat([row[:length] for row, length in zip(padded, lengths, strict=True)])

    def run(embeddings: Tensor, positions: Tensor, lengths: list[int]) -> Tensor:
        mixes = recurrent.is_recurrent(backbone.config)
        arguments = {"seq_idx": recurrent.MixerBatches.of_whole(lengths, device, lockstep)} if mixes else {}
        return run_packed(backbone, embeddings, positions, Packed(lengths, device), **arguments)

    limit = long_rope.short_context(backbone.config)
    if limit is None or max(lengths) <= limit:
        return run(embeddings, packed_positions(lengths, device), lengths)
    lengths, *indices = long_rope.causal_passes(lengths, limit)
    positions, sources, targets = (index.to(device, non_blocking=True) for index in indices)
    return run(embeddings[sources], positions, lengths)[targets]


@torch.no_grad()
def enable_packing(backbone: Any, logits_of: Callable[[Tensor], Tensor]) -> bool:
    """Switch to packed rows if they give the model's own logits, and return whether they do.

    A model that fails runs one sequence at a time. `logits_of` is our LM head, which is checked too.
    """
    name, config = type(backbone).__name__, backbone.config
    ids = torch.arange(5, 11, device=backbone.device)
    expected = backbone(input_ids=ids[None], use_cache=False).logits[0].float()
    embeddings = backbone.get_input_embeddings()(torch.cat([ids[2:], ids]))

    def agrees(packs: bool) -> bool:
        logits = logits_of(sequence_states(backbone, embeddings, [4, 6], packs)[4:])
        wanted = expected[:, : logits.size(1)]
        return bool((logits - wanted).norm() <= (1e-3 if embeddings.dtype == torch.float32 else 0.1) * wanted.norm())

    # Chunked attention and attention sinks would pass this short check, or nearly, and still be wrong.
    plain = {*(getattr(config.get_text_config(), "layer_types", None) or ())} <= _PACKABLE
    plain &= not any(key.endswith(".sinks") for key, _ in backbone.named_parameters())
    mixes, stock = recurrent.is_recurrent(config), config._attn_implementation
    if plain and (mixes or backbone.is_backend_compatible()):
        if attention_shapes(config):
            backbone.set_attn_implementation(IMPLEMENTATION)
        if limit := long_rope.short_context(config):
            long_rope.accept_long_positions(backbone, limit)
        if (not mixes or _pack_recurrent_layers(backbone, embeddings)) and agrees(packs=True):
            return True
        backbone.set_attn_implementation(stock)
    if mixes or backbone._is_stateful:
        raise InputError(f"{name} is not supported: its recurrent state cannot be kept apart for each sequence")
    if cache_obstacle(config):
        raise InputError(f"{name} is not supported: it has LongRoPE outside transformers' attention interface")
    if not agrees(packs=False):
        raise InputError(f"{name} is not supported: its logits are not finite, or do not follow from its LM head")
    return False


def _pack_recurrent_layers(backbone: Any, embeddings: Tensor) -> bool:
    """Return whether every recurrent layer is told where a row's sequences are, and can go on from a state."""
    mixers, lengths, device = recurrent.find_mixers(backbone), [len(embeddings)], embeddings.device
    if not mixers or (attention_shapes(backbone.config) and backbone.config._attn_implementation != IMPLEMENTATION):
        return False
    recurrent.accept_packed_rows(backbone)
    batches = recurrent.MixerBatches.of_whole(lengths, device, single=True)
    run_packed(backbone, embeddings, packed_positions(lengths, device), Packed(lengths, device), seq_idx=batches)
    return batches.layers_run == len(mixers) and recurrent.continues_from_state(backbone)
