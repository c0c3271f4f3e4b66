"""What has to stay the same for a run to resume: the settings that decide what it learns, and its data."""

import hashlib
import json
from fnmatch import fnmatchcase
from typing import Any

from hybridlink.config.loader import differences, validate
from hybridlink.data.io import hub
from hybridlink.data.sources import Source
from hybridlink.training.config import TrainingConfig
from tools.settings import EnvironmentSettings

# These change a run's speed, its memory, its records or its end, and not what a step learns.
FREE_KEYS = (
    "output", "save_every", "keep_last", "report_to", "validation.every", "steps",
    "micro_batch_size", "micro_batch_tokens", "gradient_checkpointing", "compile", "cpu_bf16", "deepspeed",
    "share_prefixes",
    "learners", "ray_address", "rollout.backend", "rollout.workers", "rollout.colocate", "rollout.weight_transport",
    "rollout.engine.*", "rollout.vllm.*",
    "*.processes", "*.max_unusable", "reward.deadline", "environment_limits.timeout",
    "search.index_dir", "search.timeout", "search.retries", "search.requests_per_minute",
)  # fmt: skip


def changed_setting(stored: dict[str, Any], config: TrainingConfig, where: str) -> str | None:
    """A key that the run's release did not have counts as its default."""
    before, now = (one.model_dump(mode="json") for one in (validate(type(config), stored, where), config))
    changes = (change for change in differences(before, now) if not any(fnmatchcase(change.key, k) for k in FREE_KEYS))
    return next(map(str, changes), None)


def input_digests(config: TrainingConfig) -> dict[str, str]:
    """SHA-256 of the content of each data file, Hub data set, search corpus and environment's file, by its name."""
    sources = [*dict(config)["data"], *([config.validation.data] if config.validation else [])]
    if config.search.corpus:
        sources.append(Source(path=config.search.corpus))
    named = {" ".join(filter(None, (one.path, one.config, one.split))): one for one in sources}
    code = config.environment_digests() if isinstance(config, EnvironmentSettings) else {}
    return {name: digest for name, source in named.items() if (digest := _digest(source))} | code


def _digest(source: Source) -> str | None:
    if hub.is_data_set(source.path):
        digest = hashlib.sha256()
        for row in hub.data_set_rows(source.path, source.config, source.split):
            digest.update(json.dumps(row, default=str).encode())
        return digest.hexdigest()
    if not (path := hub.local_file(source.path)).is_file():  # generated data, a pipe, or a corpus that no tool reads
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
