"""A run resumes only if the settings and the inputs that decide what it learns are unchanged."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from hybridlink.config.loader import differences, validate
from hybridlink.data.fingerprint import Fingerprint, fingerprint
from hybridlink.training.config import TrainingConfig

# These keys change a run's speed, its memory, its records or its end, and not what a step learns.
FREE_KEYS = (
    "output", "save_every", "keep_last", "report_to", "validation.every", "steps",
    "micro_batch_size", "micro_batch_tokens", "gradient_checkpointing", "compile", "cpu_bf16", "deepspeed",
    "learners", "ray_address", "rollout.backend", "rollout.workers", "rollout.colocate", "rollout.weight_transport",
    "rollout.engine.*", "rollout.vllm.*",
    "*.processes", "*.max_unusable", "reward.deadline", "environment_limits.timeout",
    "search.index_dir", "search.timeout", "search.retries", "search.requests_per_minute",
)  # fmt: skip


def changed_setting(stored: dict[str, Any], config: TrainingConfig, where: str, free: Sequence[str] = ()) -> str | None:
    """Describe the first setting that differs. A key that the stored config lacks counts as its default."""
    before = validate(type(config), stored, where).model_dump(mode="json")
    changes = differences(before, config.model_dump(mode="json"))
    # Validation inherits the run's rules, so a difference there may only be an echo of the key that the user changed.
    for change in sorted(changes, key=lambda change: change.key.startswith("validation.")):
        if not any(fnmatchcase(change.key, pattern) for pattern in (*FREE_KEYS, *free)):
            return str(change)
    return None


def run_fingerprint(config: TrainingConfig, sandbox: str | None) -> Fingerprint:
    from hybridlink.model.checkpoint import locate

    values = dict(config)
    teacher = getattr(values.get("distillation"), "teacher", None)
    models = {name: locate(name) for name in (config.model, teacher) if name}
    return fingerprint(config, models, [*values["data"], config.validation and config.validation.data], sandbox)
