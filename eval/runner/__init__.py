"""Running models on tasks, in this process or on Ray."""
