"""Users' functions and MCP servers as tools."""
