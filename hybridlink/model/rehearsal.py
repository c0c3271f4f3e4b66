"""A rehearsal tries a save and a load before a run's first step, so that a fault in either costs no training."""

import tempfile
from pathlib import Path

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_description, load_link, read_agent_config, save_model
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.weights import LINK_PREFIX, checkpoint_layout, merged_weights


def rehearse_checkpoint(model: HybridModel) -> None:
    """Call this after `make_trainable` and before sharding. It writes only small files, even for a large model.

    Every weight is merged, a bucket at a time. The config, the tokenizer and the link go through the disk, and
    transformers loads the backbone from tensors that have names and shapes but no data.
    """
    try:
        with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):
            faults = _save_and_load(model, Path(folder))
    except Exception as error:  # An architecture that does not fit may raise anything.
        faults = [f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"]
    if faults:
        name = type(model.backbone).__name__
        raise InputError(f"a checkpoint of this {name} would not load, so it is not trained: {faults[0]}")


def _save_and_load(model: HybridModel, folder: Path) -> list[str]:
    written, shapes = {}, {}
    for name, tensor in merged_weights(model, model.backbone.dtype):
        if name.startswith(LINK_PREFIX):
            written[name] = tensor.to("cpu", copy=True)
        else:
            shapes[name] = torch.empty_like(tensor, device="meta")
    placeholder = next(iter(shapes))
    save_model(model, written | {placeholder: torch.zeros(1, dtype=model.backbone.dtype)}, folder)

    config, tokenizer = load_description(folder)
    agent_config = read_agent_config(folder)
    assert agent_config is not None
    load_link(folder, tokenizer, model.head.weight.size(1), agent_config)
    unset_hf_deepspeed_config()
    _, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=checkpoint_layout(config)(shapes), device_map="meta", output_loading_info=True
    )
    missing = [f"{name} is not saved" for name in sorted(report["missing_keys"])]
    return missing + [f"the model has no place for {name}" for name in sorted(report["unexpected_keys"])]
