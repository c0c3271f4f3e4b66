"""The fork server of `forks.py` imports this module."""

import gc
import importlib

for name in (
    "hybridlink.training.sft.stages",
    "eval.runner.evaluation",
    "transformers.models.qwen3.modeling_qwen3",
    "tests.support.forks",
):
    importlib.import_module(name)
gc.freeze()  # Otherwise each of an SFT stage's garbage collections would walk all these modules.
