"""`hybridlink doctor` reports what this machine can run, and what works on a given model."""
