"""The Makefile runs these experiments from a checkout."""
