"""Users' environments outside the worker: a class in host processes, an MCP server, or an OpenEnv server."""
