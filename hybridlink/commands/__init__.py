"""These sub-commands deal with data, tools and the installation."""
