"""The toy task of `make proof` is to follow chains of modular arithmetic."""
