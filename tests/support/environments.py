"""These environments are written as a user would. Host processes load this file, so it imports no test helper."""

import asyncio
import contextlib
import os
import re
import signal
import sqlite3
import time
from pathlib import Path

from hybridlink.data.users import ScriptedUser, SimulatedUser


class Ledger:
    """This follows TRL's convention. The toy models call `python` on the sum that they are asked for."""

    def reset(self, owner="", opening=None, fault=None, log=None, **row):
        self.owner, self.fault, self.log = owner, fault, log
        self.book = sqlite3.connect(":memory:")  # It refuses to be used from another thread.
        self.book.execute("create table entries (total)")
        self._note("reset")
        return opening

    def python(self, code: str) -> int:
        """Adds the digits.

        Args:
            code: A sum.
        """
        self._misbehave()
        total = sum(map(int, re.findall(r"\d", code)))
        self.book.execute("insert into entries values (?)", [total])
        self._note("python")
        return total

    def get_reward(self):
        """Sum all entries, which gives the toy's answer if it made one call and saw no other episode's."""
        return sum(total for (total,) in self.book.execute("select total from entries"))

    def _note(self, event):
        if self.log:
            with open(self.log, "a") as file:
                print(event, self.owner, os.getpid(), file=file)

    def _misbehave(self):
        if self.fault == "crash":
            os._exit(1)
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "keep the GIL":
            re.fullmatch(r"(a+)+b", "a" * 99)
        if self.fault == "exit":
            raise SystemExit
        if self.fault == "raise":
            raise KeyError("no such order")


class Talk(Ledger):
    """The toy is asked its `script` after the first question."""

    def reset(self, script=(), url=None, **row):
        self.user = SimulatedUser("Ask for sums.", url=url, model="user", seed=1) if url else ScriptedUser(script)
        return super().reset(**row)

    def respond(self, reply):
        return self.user.respond(reply)

    def get_reward(self):
        return len(self.user.replies) + 10 * ("<think>" in "".join(self.user.replies))


class Crowd(Ledger):
    """No call returns before 64 episodes are live. Then one of them kills its rollout worker."""

    def _misbehave(self):
        while Path(self.log).read_text().count("reset") < 64:
            time.sleep(0.1)
        with contextlib.suppress(FileExistsError):
            os.mkdir(f"{self.log}.killed")
            os.kill(os.getppid(), signal.SIGKILL)


class Counter:
    """This class is async, its `reset` names its columns, and its tool is not documented as TRL wants."""

    async def reset(self, start: int):
        self.count = start

    async def add(self, amount: int, wait: float = 0) -> dict:
        """Adds."""
        await asyncio.sleep(wait)
        self.count += amount
        return {"count": self.count}

    async def get_reward(self):
        return self.count
