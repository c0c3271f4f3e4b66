"""Word problems with no tool, derived from GSM8K's training split, and the ways to think compared on them."""
