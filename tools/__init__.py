"""This package has the tools that an agent can call. It imports none of its siblings."""
