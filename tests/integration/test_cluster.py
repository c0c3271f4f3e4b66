"""HybridRL when processes die, and on more than one node."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time

import psutil
import pytest
import ray

from rollout.distributed.cluster import Cluster
from tests.support.tiny import (
    ROOT,
    assert_same_training,
    free_port,
    hybridlink,
    kill_when,
    read_lines,
    rl_settings,
    write_config,
)
from train_rl import train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def straight(trained, eight, tmp_path_factory):
    """Four undisturbed steps."""
    output = tmp_path_factory.mktemp("straight")
    train(rl_settings(trained, eight, output, steps=4))
    return output


def test_cluster_four_steps_equal_two_kill_resume_two(trained, eight, tmp_path, straight):
    config = rl_settings(trained, eight, tmp_path / "run", steps=4, save_every=2)
    command = ["rl", "--config", write_config(tmp_path / "rl.yaml", config)]
    kill_when(config.output / "checkpoints" / "step-2", *command)
    assert not (config.output / "final").exists()
    for name in ("tools", "rewards"):  # the user's own files, which must not shadow ours in Ray's workers
        (tmp_path / f"{name}.py").write_text("raise ImportError('shadowed')")
    assert "Resuming from" in hybridlink(*command, cwd=tmp_path).stderr
    assert_same_training(config.output, straight, trained)


def test_cluster_survives_a_killed_rollout_worker(trained, eight, tmp_path, straight, monkeypatch):
    roll_out, calls = Cluster.roll_out, []

    def kill_in_step_three(cluster, *arguments):
        calls.append(1)
        if len(calls) == 3:  # frozen first, so that it dies with prompts in hand
            pid = ray.get(cluster._workers[1].__ray_call__.remote(lambda _: os.getpid()))
            os.kill(pid, signal.SIGSTOP)
            threading.Timer(1, os.kill, (pid, signal.SIGKILL)).start()
        return roll_out(cluster, *arguments)

    monkeypatch.setattr(Cluster, "roll_out", kill_in_step_three)
    train(rl_settings(trained, eight, tmp_path, steps=4, rollout={"workers": 2}))
    assert [row["replaced_workers"] for row in read_lines(tmp_path / "metrics.jsonl")] == [0, 0, 1, 1]
    assert_same_training(tmp_path, straight, trained)


def test_cluster_overlap_is_one_step_stale_at_most(trained, eight, tmp_path, monkeypatch):
    events = []

    def spy(name):
        method = getattr(Cluster, name)

        def recorded(*arguments):
            result = method(*arguments)
            events.append(name)
            return result

        monkeypatch.setattr(Cluster, name, recorded)

    spy("roll_out")
    spy("sync_weights")
    train(rl_settings(trained, eight, tmp_path, steps=4, rollout={"overlap": True, "colocate": False}, lr=3e-4))
    # The rollouts of step n end after n - 2 syncs, and none is under way during a sync.
    assert events == ["roll_out", *["roll_out", "sync_weights"] * 3, "sync_weights"]
    gaps = [row["logprob_gap"] for row in read_lines(tmp_path / "metrics.jsonl")]
    assert gaps[0] < 1e-5 < min(gaps[1:])


@contextlib.contextmanager
def two_nodes(hidden):
    """Two raylets that each claim one GPU. Each is in a mount namespace where the folder `hidden` is empty."""
    address = f"127.0.0.2:{free_port()}"
    start = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", str(hidden), "--chdir", str(ROOT), sys.executable]
    start += ["-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1", "--num-gpus=1"]
    start += ["--disable-usage-stats", "--object-store-memory=200000000"]
    sockets = tempfile.mkdtemp(prefix="ray", dir="/tmp")  # short, as socket paths must be
    head = ["--head", f"--port={address.partition(':')[2]}", "--include-dashboard=false", f"--temp-dir={sockets}"]
    env = os.environ | {"PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": "none"}
    nodes = []
    try:
        for count, role in enumerate((head, [f"--address={address}"])):
            own = [f"--min-worker-port={21000 + 500 * count}", f"--max-worker-port={21499 + 500 * count}"]
            own += [f"--node-ip-address=127.0.0.{2 + count}"]
            with tempfile.TemporaryFile() as log:
                nodes.append(psutil.Popen([*start, *role, *own], stdout=log, stderr=subprocess.STDOUT, env=env))
                deadline = time.monotonic() + 180
                while b"runtime started" not in (output := os.pread(log.fileno(), 1 << 20, 0)):
                    assert nodes[-1].poll() is None and time.monotonic() < deadline, output.decode()
                    time.sleep(0.2)
        yield address
    finally:
        for process in [one for node in nodes if node.poll() is None for one in (node, *node.children(recursive=True))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(sockets, ignore_errors=True)


@pytest.mark.skipif(
    not (shutil.which("bwrap") and importlib.util.find_spec("deepspeed")), reason="no bubblewrap or DeepSpeed"
)
def test_cluster_of_two_nodes_with_no_shared_folder(request, eight, tmp_path, monkeypatch):
    if {*psutil.net_if_addrs()} != {"lo"}:  # a cluster listens on every interface, so it gets a network of its own
        again = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", sys.executable, "-m", "pytest", request.node.nodeid]
        done = subprocess.run(again, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout[-8000:] + done.stderr
        return
    trained, straight = map(request.getfixturevalue, ("trained", "straight"))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")
    with two_nodes(tmp_path.parent) as address:
        config = rl_settings(trained, eight, tmp_path / "run", steps=4, save_every=1, ray_address=address)
        command = ["rl", "--config", write_config(tmp_path / "rl.yaml", config)]
        output = kill_when(config.output / "checkpoints" / "step-1", *command, how=signal.SIGTERM)
        assert "2 learner(s) and 2 hf rollout worker(s) on 2 node(s)" in output and "stopped on request" in output
        assert "Resuming from" in hybridlink(*command).stderr  # each node needs its shard back
    assert_same_training(config.output, straight, trained)
