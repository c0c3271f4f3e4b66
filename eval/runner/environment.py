"""These names have moved."""

from eval.tasks.task import check_environments
from rollout.loading import agent_tools

__all__ = ["agent_tools", "check_environments"]
