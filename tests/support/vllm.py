"""These helpers run checks on a real vLLM."""

import os
import subprocess
import sys

import pytest

from benchmarks.vllm_cpu import ENVIRONMENT, INSTALLED
from tests.support.tiny import ROOT

CPU_BUILD = ENVIRONMENT
needs_vllm = pytest.mark.skipif(not INSTALLED, reason="no CPU build of vLLM")


def run_comparison(name, *arguments, env=CPU_BUILD):
    """Run a script of this folder and return what it printed. vLLM keeps global state, so each gets its own process."""
    script = [sys.executable, "-m", f"tests.support.{name}", *map(str, arguments)]
    done = subprocess.run(script, env=os.environ | env, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0 and "compared" in done.stdout, done.stdout[-4000:] + done.stderr[-6000:]
    return done.stdout + done.stderr
