from eval.runner.api import evaluate as evaluate
from hybridlink.training.api import train_rl as train_rl
from hybridlink.training.api import train_sft as train_sft
from rollout.agent import Agent as Agent

__version__: str
__all__ = ["Agent", "evaluate", "train_rl", "train_sft"]
