"""The model and how it learns."""

import os

__version__ = "0.1.0"

# The libraries underneath report usage unless told not to. A user's own setting wins.
for _name, _value in {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}.items():
    os.environ.setdefault(_name, _value)
