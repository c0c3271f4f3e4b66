"""What `--dry-run` says that a run needs: GPU memory, host RAM, disk and hours, from configs alone."""

from typing import Any


def training_memory(config: Any, ranks: int, positions: int) -> Any:
    from hybridlink.training.estimate.sft import plan_sft

    return plan_sft(config, {"format_activation": [[positions]]}, ranks)


def rl_memory(config: Any, learners: int) -> Any:
    from hybridlink.training.estimate.rl import plan_rl

    return plan_rl(config, learners, config.rollout.workers or learners)
