"""Commands start as forks of a process that has imported our code, which spares each of them ten seconds."""

import multiprocessing
import os

from hybridlink.cli import main
from tests.support.tiny import free_port, write_config

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preloaded"])


def fork(words, folder, **environment):
    """Start a command in `folder`. Its output is added to the file `log` there."""
    folder.mkdir(exist_ok=True)
    process = _FORKS.Process(target=_run, args=([*map(str, words)], folder, environment))
    process.start()
    return process


def _run(words, folder, environment):
    os.chdir(folder)
    os.environ |= environment
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    main(words)


def sft_on_ranks(config, ranks, *flags):
    """Run `hybridlink sft` on ranks that have the variables which torchrun gives them. Return their output."""
    folder = config.output.parent
    words = ["sft", "--config", write_config(folder / "ranks.yaml", config), "--nproc", ranks, *flags]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    group |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
    processes = [fork(words, folder, RANK=str(rank), LOCAL_RANK=str(rank), **group) for rank in range(ranks)]
    try:
        for process in processes:
            process.join(600)
            assert process.exitcode == 0, (folder / "log").read_text()[-6000:]
    finally:
        for process in processes:
            process.kill()
    return (folder / "log").read_text()
