"""What `--dry-run` says that a run needs: GPU memory, host RAM, disk and hours, from configs alone."""
