"""Running checks on a real vLLM."""

import os
import subprocess
import sys

import pytest

from benchmarks.vllm_cpu import ENVIRONMENT, INSTALLED
from tests.support.tiny import ROOT, write_config

CPU_BUILD = ENVIRONMENT
needs_vllm = pytest.mark.skipif(not INSTALLED, reason="no CPU build of vLLM")


def compare_back_ends(config, folder, env):
    return run_comparison("vllm_comparison", write_config(folder / "rl.yaml", config), env)


def run_comparison(name, argument, env):
    """vLLM keeps global state, so each comparison gets a process of its own."""
    script = [sys.executable, "-m", f"tests.support.{name}", argument]
    done = subprocess.run(script, env=os.environ | env, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0 and "compared" in done.stdout, done.stdout[-4000:] + done.stderr[-6000:]
    return done.stdout + done.stderr
