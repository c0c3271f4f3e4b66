"""`hybridlink serve`: OpenAI's chat completions and responses."""
