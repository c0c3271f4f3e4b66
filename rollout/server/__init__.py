"""`hybridlink serve` implements OpenAI's chat completions and responses."""
