"""Environments answer the calls and replies of `rollout.episode`'s loop."""
