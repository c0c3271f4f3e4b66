"""This reward function is written as for TRL's `GRPOTrainer`."""

import re
from typing import Any

from database import Database, select


def correct(
    completions: list[list[dict[str, Any]]], environments: list[Database], sql: list[str], **_: Any
) -> list[float]:
    """Give 1 if the last query found what the gold `sql` finds, and the reply states that number and no other."""
    rewards = []
    for messages, database, gold_sql in zip(completions, environments, sql, strict=True):
        gold_rows, last = select(gold_sql), messages[-1]
        stated = re.findall(r"\d+", last["content"] or "") if last["role"] == "assistant" else []
        rewards.append(float(database.rows == gold_rows and stated == [str(gold_rows[0][0])]))
    return rewards
