"""Answer extraction, and the scorers that compare an answer with the gold one."""
