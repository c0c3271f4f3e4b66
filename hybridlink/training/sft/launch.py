"""This module starts one process per device, and joins them into a process group."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from hybridlink.errors import InputError
from hybridlink.training.sft.config import SFTConfig
from hybridlink.utils.console import positive

_SAVE_SECONDS = "600"  # After SIGTERM, torchrun gives the ranks this long to save.
# Ranks wait this long for one that tokenises, saves or validates. NCCL's own ten minutes are too few for a slow disk.
COLLECTIVE_TIMEOUT = timedelta(hours=3)


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=positive, help="processes on this node (default: one per visible GPU)")
    parser.add_argument("--nnodes", type=positive, default=1, help="nodes; each runs this command (default: 1)")
    parser.add_argument("--node-rank", type=int, default=0, help="this node's number (default: 0)")
    parser.add_argument("--master-addr", help="address of node 0")
    parser.add_argument("--master-port", type=positive, default=29500, help="port on node 0 (default: 29500)")


def local_processes(args: argparse.Namespace) -> int:
    import torch

    return args.nproc or max(1, torch.cuda.device_count())


def deepspeed_of(config: SFTConfig, ranks: int) -> dict[str, Any] | None:
    """Return the DeepSpeed config that the run trains under. Without one, several ranks use DDP."""
    from hybridlink.training.sharding import choose_deepspeed

    return choose_deepspeed(config.deepspeed, ranks, config.output / "checkpoints") if config.deepspeed else None


def needs_launcher(config: SFTConfig, ranks: int) -> bool:
    """Several ranks need torchrun, and so does DeepSpeed on one, unless a launcher has started this process."""
    from hybridlink.training.sharding import require_deepspeed

    if sharded := deepspeed_of(config, ranks) is not None:
        require_deepspeed()  # Otherwise every rank would report it, under the launcher's traceback.
    return "LOCAL_RANK" not in os.environ and (ranks > 1 or sharded)


def relaunch_if_needed(args: argparse.Namespace, argv: list[str], config: SFTConfig) -> None:
    """Replace this process with torchrun, if the run needs it."""
    processes = local_processes(args)
    if not needs_launcher(config, processes * args.nnodes):
        return
    if not 0 <= args.node_rank < args.nnodes:
        raise InputError(f"--node-rank should be from 0 to {args.nnodes - 1}")
    if args.nnodes > 1 and not args.master_addr:
        raise InputError("--nnodes needs --master-addr, the address of node 0")
    rendezvous = ["--standalone", "--local-addr=127.0.0.1"]
    if args.nnodes > 1:
        rendezvous = [f"--nnodes={args.nnodes}", f"--node-rank={args.node_rank}"]
        rendezvous += [f"--master-addr={args.master_addr}", f"--master-port={args.master_port}"]
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *rendezvous]
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", _SAVE_SECONDS)
    torchrun += ["--no-python", "--"]  # It must not read our options.
    os.execv(sys.executable, [*torchrun, sys.executable, "-P", "-m", "hybridlink", "sft", *argv])


@contextmanager
def process_group() -> Iterator[tuple[int, int]]:
    """Yield this process's rank and the number of ranks."""
    import torch
    import torch.distributed as dist

    if "LOCAL_RANK" not in os.environ:
        yield 0, 1
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=COLLECTIVE_TIMEOUT)
    yield dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()


@contextmanager
def rank_zero_first(rank: int) -> Iterator[None]:
    if rank:
        barrier()
    yield
    if not rank:
        barrier()


def barrier() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        dist.barrier()
