"""Both lookahead stages learn from the frozen backbone's states and likeliest tokens.

The backbone reads each example once, as text, and the results stay on disk until the run ends. So the link's stage
never runs the backbone, and the merging stage needs no second copy of it.
"""

import itertools
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from hybridlink import markup
from hybridlink.episode import Episode, Text
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.head import CHUNK_LOGITS
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.layout import Slot
from hybridlink.training.sft import launch
from hybridlink.training.sft.token_cache import Example, Examples, as_text
from hybridlink.utils.console import progress
from hybridlink.utils.files import partial_name, publish, writing_tensors

TOP_TOKENS = 8
_CPU_POSITIONS, _GPU_POSITIONS = 2048, 32768  # A forward pass takes about this many.
_FILE_POSITIONS = 1 << 15  # A file holds about this many, unless that would make more than `_MOST_FILES`.
_MOST_FILES = 512


class Lesson(NamedTuple):
    """The frozen backbone computed these before each written token."""

    states: Tensor  # [tokens, hidden]
    top_ids: Tensor  # [tokens, TOP_TOKENS]
    top_logprobs: Tensor  # [tokens, TOP_TOKENS]


class Teacher:
    def __init__(self, model: HybridModel, untrained_anchors: Sequence[str], folder: Path) -> None:
        """The backbone never sees the latent anchors, nor the `untrained_anchors`."""
        unseen = {markup.LATENT, markup.END_LATENT, *untrained_anchors}
        self._mask = sum(1 << bit for bit, anchor in enumerate(markup.ANCHORS) if anchor in unseen)
        self.unseen = {token for bit, token in enumerate(model.renderer.anchors) if self._mask >> bit & 1}
        self._folder = folder
        self._files: dict[str, safe_open] = {}  # The keys are those of the examples.

    def read(self, model: HybridModel, rows: Sequence[tuple[Examples, int]], stop: threading.Event) -> None:
        """Compute what the folder lacks for these rows, shared among the ranks. A stopped run keeps whole files."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        positions = sum(examples.lengths[row] for examples, row in rows)
        blocks = _split(rows, max(_FILE_POSITIONS, positions // _MOST_FILES))
        paths = [self._folder / f"{index}.safetensors" for index in range(len(blocks))]
        missing = [(path, block) for path, block in zip(paths, blocks, strict=True) if not path.exists()]
        launch.barrier()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._check_disk(model, [row for _, block in missing for row in block])
        own = missing[rank::ranks]
        for path, block in progress("teacher", len(own), own, show=rank == 0 and bool(own)):
            if stop.is_set():
                break
            tensors: dict[str, Tensor] = {}
            for batch in _split(block, _CPU_POSITIONS if model.device.type == "cpu" else _GPU_POSITIONS):
                tensors |= self._lessons(model, [examples[row] for examples, row in batch])
            with writing_tensors(path):
                save_file(tensors, partial_name(path))
            publish(partial_name(path), path)
        launch.barrier()
        if not all(path.exists() for path in paths):
            raise RunStopped("stopped on request while the frozen model read the data; the same command resumes")
        for path, block in zip(paths, blocks, strict=True):
            self._files |= dict.fromkeys((examples.key(row) for examples, row in block), safe_open(path, "pt"))

    def view(self, episode: Episode) -> Episode:
        """Return the episode as the frozen backbone reads it."""
        return Episode(
            [
                Text([token for token in part.ids if token not in self.unseen], "") if isinstance(part, Text) else part
                for part in as_text(episode).segments
            ]
        )

    def lesson(self, examples: Sequence[Example], device: torch.device) -> Lesson:
        """Return the rows for the written tokens of the examples' views, end to end."""
        keys = [example.key for example in examples]
        columns = ([self._files[key].get_tensor(f"{key}.{name}") for key in keys] for name in Lesson._fields)
        states, ids, logprobs = (torch.cat(column).to(device, non_blocking=True) for column in columns)
        return Lesson(states, ids.long(), logprobs)

    @torch.no_grad()
    def _lessons(self, model: HybridModel, examples: Sequence[Example]) -> dict[str, Tensor]:
        views = [self.view(example) for example in examples]
        layout = model.lay_out(views)
        states = model.hidden_of(layout)[layout.where(Slot.CHOSEN) - 1]
        tops = []
        for part in states.split(max(1, CHUNK_LOGITS // model.renderer.size)):
            masks = torch.full((len(part),), self._mask, device=part.device)
            tops.append(model.head.mask_logits(model.head.logits(part), masks).log_softmax(-1).topk(TOP_TOKENS))
        logprobs, ids = map(torch.cat, zip(*tops, strict=True))
        sizes = [view.sampled_tokens for view in views]
        return {
            f"{example.key}.{name}": rows.clone()
            for name, column in zip(Lesson._fields, (states.bfloat16(), ids.int(), logprobs), strict=True)
            for example, rows in zip(examples, column.cpu().split(sizes), strict=True)
        }

    def _check_disk(self, model: HybridModel, rows: Sequence[tuple[Examples, int]]) -> None:
        tokens = sum(examples.written[row] for examples, row in rows)
        needed, free = tokens * (2 * model.head.weight.size(1) + 8 * TOP_TOKENS), shutil.disk_usage(self._folder).free
        if needed > free:
            raise InputError(
                f"{self._folder}: the frozen model's states for {tokens:,} tokens take {needed / 2**30:.1f} GiB, and "
                f"{free / 2**30:.1f} GiB are free; make room, or set a `limit` on both lookahead stages"
            )


def _split(rows: Sequence[tuple[Examples, int]], positions: int) -> list[list[tuple[Examples, int]]]:
    """Split the rows, in order, into runs of about `positions` positions."""
    ends = itertools.accumulate(examples.lengths[row] for examples, row in rows)
    runs = itertools.groupby(zip(ends, rows, strict=True), key=lambda pair: (pair[0] - 1) // positions)
    return [[row for _, row in run] for _, run in runs]
