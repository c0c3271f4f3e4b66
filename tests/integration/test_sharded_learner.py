"""The learner's optional terms work under DeepSpeed, on two ranks whose work is uneven."""

import os
import subprocess
import sys

import pytest

from tests.support.tiny import ROOT, free_port

pytestmark = pytest.mark.slow


def test_deepspeed_ranks_with_and_without_thoughts_match_one_process(trained, dense, lookahead, tmp_path):
    pytest.importorskip("deepspeed")
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    command = [sys.executable, "-m", "tests.support.sharded_learner", trained, dense, lookahead, tmp_path]
    ranks = [
        subprocess.Popen([*command, tmp_path / rank], cwd=ROOT, env=os.environ | group | {"RANK": rank})
        for rank in ("0", "1")
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
