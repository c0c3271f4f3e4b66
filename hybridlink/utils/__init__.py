"""These utilities deal with files, journals, what is published, the terminal and the installation."""
