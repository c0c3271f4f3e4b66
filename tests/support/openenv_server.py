"""This script is a real OpenEnv server. It takes CLASS SESSIONS FD, where FD is a socket that listens on loopback."""

import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Move(Action):
    """Move along the line."""

    by: int
    tool_name: str = "legs"  # MCP's actions have a field of this name too.


class Place(Observation):
    text: str


class Line(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = property(lambda self: State(step_count=self.at))  # It raises before the first reset.

    def reset(self, seed=None, **_):
        self.at = seed
        return Place(text=f"At {self.at}.", metadata={"goal": 10})

    def step(self, action, **_):
        self.at += action.by
        return Place(text=f"At {self.at}.", reward=1 if self.at == 10 else -0.25, done=self.at == 10)


class Sums(MCPEnvironment):
    """This environment asks one of the toy's questions, and rewards a call that is about it."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = property(lambda self: State())

    def __init__(self):
        server = FastMCP("sums")

        @server.tool
        def python(code: str) -> str:
            """Adds the digits."""
            self.total = sum(int(digit) for digit in code if digit.isdigit())
            return str(self.total)

        super().__init__(server)

    def reset(self, seed=None, goal=None, **_):
        self.goal, self.total = goal, None
        return Observation()

    def step(self, action, **options):
        return self._rewarded(super().step(action, **options))

    async def step_async(self, action, **options):
        return self._rewarded(await super().step_async(action, **options))

    def _rewarded(self, observation):
        observation.reward = float(getattr(self, "total", None) == getattr(self, "goal", 0))
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError


if __name__ == "__main__":
    served = {"Line": (Line, Move, Place), "Sums": (Sums, CallToolAction, CallToolObservation)}[sys.argv[1]]
    app = create_fastapi_app(*served, max_concurrent_envs=int(sys.argv[2]))
    uvicorn.run(app, fd=int(sys.argv[3]), log_level="critical")
