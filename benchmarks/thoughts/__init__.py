"""`make thoughts`: ways to think, on real text."""
