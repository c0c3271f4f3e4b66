"""One user's processes on a node share its cores, and an API key's rate limit, through lock files."""

import os
import tempfile
from pathlib import Path

from tools.base import ToolUnavailable


def lock_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"hybridlink-locks-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise ToolUnavailable(f"{folder} belongs to another user; remove it, or set TMPDIR")
    return folder
