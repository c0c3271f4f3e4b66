"""This package has the `search` tool and its retrievers."""
