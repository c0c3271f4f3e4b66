"""A reward is a plain function. Its parameters name what it wants to know about an episode.

hybridlink rl --config configs/rl/demo.yaml --reward.functions examples/grounded_reward.py:grounded
"""

import re


def grounded(prediction: str | None, results: list[dict[str, str]]) -> float:
    """Return 1 if the answer stands in the output of a tool, so that the model did not have to guess it."""
    if not prediction:
        return 0.0
    whole = re.compile(rf"(?<!\w)(?<!\d\.){re.escape(prediction)}(?!\w|\.\d)", re.IGNORECASE)
    return float(any(result["status"] == "ok" and whole.search(result["text"]) for result in results))
