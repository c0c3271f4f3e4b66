"""A user's environment runs outside the worker, as a class in host processes, an MCP server or an OpenEnv server."""
