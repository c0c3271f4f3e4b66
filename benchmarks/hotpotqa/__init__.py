"""`make hotpotqa` trains a search agent."""
