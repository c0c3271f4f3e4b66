"""These modules estimate a run's GPU memory, host RAM, disk and hours from configs alone."""
