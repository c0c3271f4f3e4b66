"""`make hotpotqa`: a search agent."""
