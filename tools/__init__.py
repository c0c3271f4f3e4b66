"""Tools that an agent can call. This package imports none of its siblings."""
