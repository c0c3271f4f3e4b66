"""These are settings for runs on several ranks."""

import json

from hybridlink.training.sft.config import SFTConfig
from tests.support.tiny import EIGHT, ROOT, write_rows

LORA = {"rank": 2}
# A row with three turns, rows with no span, and a last batch too small to give each rank a row.
UNEVEN = [{"turns": EIGHT[:3]}, *[{"question": "Q", "rounds": [{"assistant": "7"}]}] * 2, *EIGHT[3:7]]


def sharding(folder, name):
    """Write the shipped config, but with even the tiny model's parameters sharded."""
    config = json.loads((ROOT / "configs" / "deepspeed" / f"{name}.json").read_text())
    config["zero_optimization"] |= {key: 5000 for key in config["zero_optimization"] if key.endswith("bucket_size")}
    if "zero3" in name:
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    (folder / "zero.json").write_text(json.dumps(config))
    return folder / "zero.json"


def sft_settings(start, eight, folder, name, epochs=1, **changes):
    stage = {"epochs": epochs, "lr": 1e-3}
    stages = {"format_activation": stage, "hybridlink_activation": stage, "self_conditioned": stage}
    data = write_rows(folder / "uneven.jsonl", UNEVEN)
    validation = {"data": {"path": str(eight), "limit": 3}, "every": 99, "rules": {"budget": 80}}
    values = {"model": str(start), "data": str(data), "output": folder / name, "validation": validation}
    values["span"] = {"min_steps": 2}
    return SFTConfig(**values | {"system_prompt": "Be brief.", "batch_size": 3, "stages": stages} | changes)
