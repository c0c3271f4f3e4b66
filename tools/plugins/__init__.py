"""This package makes tools of users' functions and MCP servers."""
