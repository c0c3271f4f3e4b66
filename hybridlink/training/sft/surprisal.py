"""Chunks chosen by surprisal: measuring it under the stage-1 model, once for a run, and cutting the examples by it."""

import itertools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors.numpy import load_file, save_file

from hybridlink.data.chunks import starts_by_surprisal, surprisal_threshold
from hybridlink.episode import Episode
from hybridlink.errors import RunStopped
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.layout import Slot
from hybridlink.training.sft import launch
from hybridlink.training.sft.config import SFTConfig
from hybridlink.training.sft.examples import Data, check_span_bounds
from hybridlink.training.sft.rechunking import Rechunked
from hybridlink.training.sft.token_cache import Examples
from hybridlink.utils.console import log, progress
from hybridlink.utils.files import partial_name, publish, writing_tensors

_TOKENS = 8192  # in a forward pass


def by_surprisal(data: Data, model: HybridModel, config: SFTConfig, folder: Path, stop: threading.Event) -> Data:
    """`model` is the one that stage 1 left. It is asked only once: a resumed run finds its answers in `folder`."""
    sources, path = len(config.data), folder / "surprisal.safetensors"
    measured = [*data.examples[:sources], *data.heldout[:1]]
    exists = path.exists()
    launch.barrier()
    if not exists:
        values = {str(index): _measure(model, part, stop) for index, part in enumerate(measured)}
        if not dist.is_initialized() or dist.get_rank() == 0:
            folder.mkdir(exist_ok=True)
            with writing_tensors(path):
                save_file(values, partial_name(path))
            publish(partial_name(path), path)
        launch.barrier()
    values = load_file(path)
    training = np.concatenate([values[str(index)] for index in range(sources)])

    examples: list[Rechunked] = []
    heldout: list[Rechunked] = []
    spans = []
    for variant, density in enumerate(config.densities):
        threshold = surprisal_threshold(training, density)
        parts = [*data.examples[variant * sources : (variant + 1) * sources], *data.heldout[variant : variant + 1]]
        cut = [
            Rechunked(
                part.table,
                part.rows,
                starts=starts_by_surprisal(values[str(index)], threshold, config.tokens_per_thought),
            )
            for index, part in enumerate(parts)
        ]
        examples, heldout = examples + cut[:sources], heldout + cut[sources:]
        starts = np.concatenate([part.starts for part in cut[:sources]])
        spans += np.add.reduceat(starts, np.flatnonzero(np.isinf(training)), dtype=int).tolist()
        message = "Density %d: a chunk starts at a token of over %.3g nats, and holds %.2f tokens on average."
        log.info(message, density, threshold, 1 / starts.mean())
    check_span_bounds(spans, config.span)
    return Data(data.agent_config, [*examples], [*heldout])


@torch.no_grad()
def span_surprisals(model: HybridModel, episodes: Sequence[Episode]) -> np.ndarray:
    """Of every span token, in nats. That of a span's first is infinite: a chunk has to start there."""
    layout = model.lay_out(episodes)
    tokens = layout.where(Slot.THOUGHT)
    hidden = model.hidden_of(layout)
    values = -model.head(hidden[tokens - 1], layout.ids[tokens], layout.logit_mask[tokens])
    return values.masked_fill(layout.slots[tokens - 1] != Slot.THOUGHT, torch.inf).cpu().numpy()


def _measure(model: HybridModel, examples: Examples, stop: threading.Event) -> np.ndarray:
    """Each rank takes a stretch of the rows, and all get the whole."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    rows = [row for row in np.array_split(range(len(examples)), ranks)[rank].tolist() if examples.latent_steps[row]]
    batch_of = dict(zip(rows, np.cumsum([examples.lengths[row] for row in rows]) // _TOKENS, strict=True))
    batches = [[*batch] for _, batch in itertools.groupby(rows, batch_of.get)]
    own = [np.zeros(0, np.float32)]
    for batch in progress("surprisal", len(batches), batches, show=rank == 0):
        if stop.is_set():
            break
        own.append(span_surprisals(model, [examples[row] for row in batch]))
    shares: list[Any] = [None if stop.is_set() else np.concatenate(own)] * ranks
    if ranks > 1:
        dist.all_gather_object(shares, shares[rank])
    if any(share is None for share in shares):
        raise RunStopped("stopped on request while measuring surprisal; the same command resumes")
    return np.concatenate(shares)
