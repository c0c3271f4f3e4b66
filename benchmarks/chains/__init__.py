"""Chains of modular arithmetic, the toy task of `make proof`."""
