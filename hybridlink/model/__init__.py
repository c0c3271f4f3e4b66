"""This package holds the backbone with its link, the chat formats, and checkpoints."""
