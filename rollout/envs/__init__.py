"""Environments, and the one loop that drives them. The engine below it only generates."""
