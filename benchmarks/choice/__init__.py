"""`make choice` tests whether RL learns to choose how to think."""
