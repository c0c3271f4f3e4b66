"""Files, journals, the terminal and the installation."""
