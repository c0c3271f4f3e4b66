"""This package has the `python` tool and its sandboxes."""
