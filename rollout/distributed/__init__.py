"""Learners and rollout workers on Ray."""
