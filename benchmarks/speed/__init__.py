"""`make bench` times our engines beside their baselines, on the same work."""
