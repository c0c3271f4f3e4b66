"""`hybridlink serve`: OpenAI-compatible chat completions."""
