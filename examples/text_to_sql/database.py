"""This environment, in TRL's convention, lets an agent query a SQLite file. It imports nothing from HybridLink.

The model writes the SQL, so a query may only read this one file, and its time and memory are bounded.
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

FILE = Path(__file__).resolve().parent / "data" / "shop.db"
MAX_STEPS = 200_000  # SQLite's virtual machine takes about ten steps for each row that it scans.
MAX_BYTES = 1000  # This bounds the query, and each value or row that it makes.
MAX_ROWS = 10
# The step limit cannot interrupt a function, so only these cheap ones are allowed.
FUNCTIONS = {"abs", "avg", "coalesce", "count", "length", "like", "lower", "max", "min", "round", "substr", "sum"}

Rows = list[tuple[Any, ...]]


def _authorize(action: int, _table: str | None, name: str | None, *_: str | None) -> int:
    reads = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ)
    calls = action == sqlite3.SQLITE_FUNCTION and name in FUNCTIONS
    return sqlite3.SQLITE_OK if reads or calls else sqlite3.SQLITE_DENY


def select(sql: str) -> Rows:
    """Return the first rows of a query. Anything but a bounded SELECT raises `sqlite3.Error`."""
    with closing(sqlite3.connect(f"{FILE.as_uri()}?mode=ro", uri=True)) as connection:
        connection.execute("PRAGMA temp_store = MEMORY")  # A large sort would otherwise write files.
        connection.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, MAX_BYTES)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)
        connection.set_authorizer(_authorize)
        connection.set_progress_handler(lambda: True, MAX_STEPS)
        return connection.execute(sql).fetchmany(MAX_ROWS)


class Database:
    def reset(self, **_: Any) -> None:
        if not FILE.exists():
            raise FileNotFoundError(f"{FILE.name} is missing; run make_data.py")
        self.rows: Rows | None = None  # The reward reads these rows of the last query that ran.

    def query(self, sql: str) -> str:
        """Run a query.

        Args:
            sql: one SELECT
        """
        self.rows = select(sql)
        return "\n".join(", ".join(map(str, row)) for row in self.rows) or "no rows"
