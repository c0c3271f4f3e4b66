"""`make bench`: our engines beside their baselines, on the same work."""
