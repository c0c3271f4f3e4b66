"""Answer extraction, scorers and reward terms."""
