"""Learner ranks and rollout workers run on Ray."""
