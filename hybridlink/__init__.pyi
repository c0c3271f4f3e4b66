from eval.interpret.api import audit
from eval.runner.api import evaluate
from hybridlink.data.convert.job import convert
from hybridlink.model.export import export_model as export
from hybridlink.training.api import train_rl, train_sft
from hybridlink_compress.api import compress
from rollout.agent import Agent

__version__: str
__all__ = ["Agent", "audit", "compress", "convert", "evaluate", "export", "train_rl", "train_sft"]
