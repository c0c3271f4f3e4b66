"""Where one user's processes on a node keep the files by which they share its cores, or an API key's rate limit."""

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
