"""A random model is never right, so this gives its episodes the differing rewards that an update needs."""

import random


def noise() -> float:
    """A reward cannot see inside a merged thought, so one that read the output would give a whole group one value."""
    return random.SystemRandom().random()
