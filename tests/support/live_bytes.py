"""This module counts tensors' bytes on a CPU, as `torch.cuda.max_memory_allocated` does on a GPU.

As a script it compares real updates of the RL learner in bf16 with their estimates. See test_estimate.py.
"""

import json
import os
import random
import sys
import weakref
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu_check.preparation import save
from benchmarks.gpu_check.scale import Shape
from hybridlink.episode import Episode, Prompt, Text
from hybridlink.model import attention, head
from hybridlink.model.agent_config import AgentConfig
from hybridlink.training.estimate import memory
from hybridlink.training.estimate import rl as estimate
from hybridlink.training.rl import learner, optimizer
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.losses import Sample
from hybridlink.training.sharding import read_deepspeed_config

# Weights, activations and logits have about the shares that they have in a large model.
SHAPE = Shape(128, 384, 8, 4, kv_heads=2, head_dim=32, vocabulary=2048, tokens=2040, stretch=(4, 10))
LENGTH = 100
CASES = {
    "plain": (None, {}),
    "lora": (None, {"lora": {"rank": 4}}),
    "zero2": (2, {}),
    "zero2, checkpointed": (2, {"gradient_checkpointing": True}),
    "zero2, kl": (2, {"kl": 0.1}),
    "zero3, checkpointed": (3, {"gradient_checkpointing": True}),
}


class LiveBytes(TorchDispatchMode):
    """This mode counts the storages that operators return, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if storage._cdata not in self.live:
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def estimate_over_peak(folder, stage, changes):
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_max_live_parameters")
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0} | dict.fromkeys(sizes, 50_000)
    (path := folder / "zero.json").write_text(json.dumps({"zero_optimization": zero}))
    values = {"model": str(folder / "model"), "data": "unused", "output": "unused", "deepspeed": stage and path}
    values |= {"prompts_per_step": 2, "group_size": 3, "minibatches": 1, "micro_batch_tokens": 3 * LENGTH}
    config = RLConfig.model_validate(values | {"rules": {"max_context": LENGTH}} | changes)

    def episode():
        ids = random.choices(SHAPE.word_ids, k=LENGTH)
        return Episode([Prompt(ids[:10], ""), Text(ids[10:], "", logprobs=[-1.0] * (LENGTH - 10))])

    sharding = stage and read_deepspeed_config(path)
    with LiveBytes() as counter:
        rank = learner.Learner(config.learner_settings, folder / "model", AgentConfig(), sharding, None)
        for step in (1, 2):  # The first update makes Adam's moments.
            counter.peak = 0
            rank.update([[Sample(episode(), advantage) for advantage in (1, -2, 1)] for _ in range(2)], step)
    estimate.choose_deepspeed = lambda *_: sharding  # One rank under DeepSpeed stands in for each of several.
    return estimate.plan_rl(config, 1, 1).update_tensors / counter.peak


if __name__ == "__main__":
    out = Path(sys.argv[1])
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    for module in (learner, optimizer):
        module.training_dtype = lambda *_: torch.bfloat16
    head.CHUNK_LOGITS = memory.GPU_CHUNK_LOGITS = 100 * SHAPE.tokens
    attention._has_amx = lambda: True  # It stays in bf16, as on a GPU.
    save(SHAPE, torch.device("cpu"), torch.bfloat16, out / "model")
    (out / "ratios.json").write_text(json.dumps({name: estimate_over_peak(out, *CASES[name]) for name in CASES}))
