import os

import pytest

from tools.sandbox.process import Bubblewrap
from tools.sandbox.python import PythonTool
from tools.settings import PythonSettings

HAS_BUBBLEWRAP = Bubblewrap(PythonSettings()).run("1").status == "ok"
needs_bubblewrap = pytest.mark.skipif(
    not HAS_BUBBLEWRAP and not os.environ.get("CI"), reason="bubblewrap does not work here"
)


def tool(sandbox="bubblewrap", **settings):
    return PythonTool(PythonSettings(sandbox=sandbox, **settings))
