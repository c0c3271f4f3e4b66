"""The `python` tool and its sandboxes."""
