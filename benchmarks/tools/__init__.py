"""These benchmarks measure the sandbox, the search index and the math scorer, each beside its baseline."""
