"""The `search` tool and its retrievers."""
