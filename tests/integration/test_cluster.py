"""These tests run HybridRL while processes die, and on more than one node."""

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

from hybridlink.training.rl.setup import prepare
from rollout.distributed.cluster import Cluster
from rollout.distributed.handles import Actor
from rollout.distributed.learner_rank import LearnerRank
from rollout.distributed.placement import Reservation
from tests.support import in_process
from tests.support.ranks import sharding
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
    """Train for four undisturbed steps."""
    output = tmp_path_factory.mktemp("straight")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollout.distributed.cluster.connect", in_process.connect)
        train(rl_settings(trained, eight, output, steps=4))
    return output


def test_cluster_survives_a_killed_rollout_worker(trained, eight, tmp_path, straight, monkeypatch):
    roll_out, calls = Cluster.roll_out, []

    def kill_in_step_three(cluster, *arguments):
        calls.append(1)
        if len(calls) == 3:  # It is frozen first, so that it dies with prompts in hand.
            pid = cluster._workers[1].call(lambda _: os.getpid()).get()
            os.kill(pid, signal.SIGSTOP)
            threading.Timer(1, os.kill, (pid, signal.SIGKILL)).start()
        return roll_out(cluster, *arguments)

    monkeypatch.setattr(Cluster, "roll_out", kill_in_step_three)
    train(rl_settings(trained, eight, tmp_path, steps=4, rollout={"workers": 2}))
    assert [row["replaced_workers"] for row in read_lines(tmp_path / "metrics.jsonl")] == [0, 0, 1, 1]
    assert_same_training(tmp_path, straight, trained)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")
@pytest.mark.parametrize("zero", [None, "zero3"])
def test_cluster_resumes_with_another_number_of_learners(trained, eight, tmp_path, straight, monkeypatch, zero):
    """One learner without DeepSpeed takes the first step, two take the next two, and one goes on from their shards."""
    values = {"deepspeed": zero and sharding(tmp_path, zero), "rollout": {"workers": 1}}
    with monkeypatch.context() as patch:
        patch.setattr("rollout.distributed.cluster.connect", in_process.connect)
        train(rl_settings(trained, eight, tmp_path / "run", steps=1, learners=1, **values))
    copy, start, started = Reservation.copy, Actor.start, set()

    def copy_before_the_rendezvous(reservation, folder, name, bundle):
        assert name != "resume" or LearnerRank not in started
        return copy(reservation, folder, name, bundle)

    monkeypatch.setattr(Reservation, "copy", copy_before_the_rendezvous)
    monkeypatch.setattr(Actor, "start", lambda actor, kind, *more: started.add(kind) or start(actor, kind, *more))
    for steps, learners in ((3, 2), (4, 1)):
        started.clear()
        train(rl_settings(trained, eight, tmp_path / "run", steps=steps, learners=learners, **values))
    assert_same_training(tmp_path / "run", straight, trained)
    assert sorted(path.name for path in (tmp_path / "run" / "checkpoints").iterdir()) == ["step-3", "step-4"]


def test_cluster_saves_when_sigterm_reaches_every_process(trained, eight, tmp_path):
    config = rl_settings(trained, eight, tmp_path / "run", steps=500, save_every=500, python={})
    command = ["rl", "--config", write_config(tmp_path / "rl.yaml", config)]
    output = kill_when(config.output / "samples.jsonl", *command, how=signal.SIGTERM, whole_tree=True)
    steps = len(read_lines(config.output / "metrics.jsonl"))
    assert f"stopped on request after step {steps};" in output and "Traceback" not in output
    assert (config.output / "checkpoints" / f"step-{steps}" / "state" / "optimizer.pt").exists()


def test_cluster_runs_ahead_and_broadcasts_again_after_losing_a_worker(trained, eight, tmp_path, monkeypatch):
    update = Cluster.update

    def kill_in_step_two(cluster, groups, step):
        if step == 2:
            cluster._workers[0].kill()
        return update(cluster, groups, step)

    monkeypatch.setattr(Cluster, "update", kill_in_step_two)
    rollout = {"max_staleness": 2, "workers": 2, "weight_transport": "direct"}
    config = rl_settings(trained, eight, tmp_path, steps=7, rollout=rollout, lr=3e-4)
    train(config)
    rows = read_lines(tmp_path / "metrics.jsonl")
    assert max(row["max_staleness"] for row in rows) == 2
    assert (rows[-1]["replaced_workers"], sum(row["fallback_routes"] for row in rows)) == (1, 0)
    firsts = prepare(config).prompts.draw(21)[::3]
    assert [row["id"] for row in read_lines(tmp_path / "samples.jsonl")[::4]] == [first.problem.id for first in firsts]


@contextlib.contextmanager
def two_nodes(hidden):
    """Start two raylets that each claim one GPU. Each is in a mount namespace where the folder `hidden` is empty."""
    address = f"127.0.0.2:{free_port()}"
    start = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", str(hidden), "--chdir", str(ROOT), sys.executable]
    start += ["-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1", "--num-gpus=1"]
    start += ["--disable-usage-stats", "--object-store-memory=200000000"]
    sockets = tempfile.mkdtemp(prefix="ray", dir="/tmp")  # Socket paths must be short.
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
        for process in [own for node in nodes if node.poll() is None for own in (node, *node.children(recursive=True))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(sockets, ignore_errors=True)


@pytest.mark.skipif(
    not (shutil.which("bwrap") and importlib.util.find_spec("deepspeed")), reason="no bubblewrap or DeepSpeed"
)
def test_cluster_of_two_nodes_with_no_shared_folder(request, eight, tmp_path, monkeypatch):
    if {*psutil.net_if_addrs()} != {"lo"}:  # A cluster listens on every interface, so it gets its own network.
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
        assert "Resuming from" in hybridlink(*command).stderr  # Each node needs its shard back.
    assert_same_training(config.output, straight, trained)
