"""These converters turn the layouts of public data sets into trajectories."""
