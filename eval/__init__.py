"""Evaluation: tasks, the runner and its statistics."""
