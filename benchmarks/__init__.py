"""Experiments that are run from a checkout, by the Makefile."""
