"""The sub-commands for data, tools and the installation."""
