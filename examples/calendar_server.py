"""This MCP server has two tools.

hybridlink tool call weekday '{"day": "1969-07-20"}' --plugins.mcp "python examples/calendar_server.py"
"""

from datetime import date

from mcp.server.mcpserver import MCPServer

server = MCPServer("calendar")


@server.tool()
def weekday(day: date) -> str:
    """Names the day of the week of a date, given as YYYY-MM-DD."""
    return day.strftime("%A")


@server.tool()
def days_between(start: date, end: date) -> int:
    """Counts the days from one date to another, both given as YYYY-MM-DD."""
    return (end - start).days


if __name__ == "__main__":
    server.run()
