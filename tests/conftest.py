import gc
import logging
import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tiny models gain nothing from threads, and tests start many processes.
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Every server that a test starts listens on loopback alone.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "VLLM_HOST_IP": "127.0.0.1", "RAY_USAGE_STATS_ENABLED": "0"}
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
os.environ.pop("RAY_ADDRESS", None)
os.environ |= {"MAKEFLAGS": "", "ARGS": ""}  # Those of `make test ARGS=...` must not reach a test's own `make`.
# Exact comparisons need fp32, so only the commands that test_gpu.py starts get to see the GPUs.
os.environ.setdefault("TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["HF_DATASETS_CACHE"] = (_DATASETS := tempfile.TemporaryDirectory(prefix="hybridlink-tests-")).name

import pytest
import ray
from filelock import FileLock
from hypothesis import settings

from hybridlink.cli import main
from hybridlink.training.sft.config import SFTConfig
from hybridlink.utils.console import log
from tests.support.tiny import EIGHT, make_base, make_model, write_rows
from train_sft import train

FUZZ = int(os.environ.get("FUZZ", 0))
settings.register_profile("quick", max_examples=FUZZ or 150, derandomize=not FUZZ, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Every SFT stage runs the garbage collector three times, which would otherwise walk all imported modules."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports its frozen objects as leaks at exit.


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "base")


@pytest.fixture(scope="session")
def eight(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "eight.jsonl", EIGHT)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """This is a tiny Qwen3 with spare vocabulary rows, and heads wide enough for vLLM's kernels."""
    sizes = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 128, "initializer_range": 0.05}
    return make_base(tmp_path_factory.mktemp("base"), "qwen3", spare_rows=12, **sizes)


def trained_once(tmp_path_factory, name, **settings):
    """A run's processes share the model. With `TEST_MODELS=DIR` it is kept there, and later runs do too."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    output = Path(os.environ.get("TEST_MODELS") or shared / "models", name)
    with FileLock(output.with_suffix(".lock")):
        if not (output / "final").exists():
            sizes = {"batch_size": 8, "micro_batch_size": 8, "save_every": 1000}
            train(SFTConfig(output=output, system_prompt="Be brief.", **sizes, **settings))
    return output / "final"


@pytest.fixture(scope="session")
def trained(tmp_path_factory, base, eight):
    """This is that model after all three stages. It knows the eight episodes by heart."""
    stages = {
        "format_activation": {"epochs": 220, "lr": 6e-3},
        "hybridlink_activation": {"epochs": 200, "lr": 1e-2},
        "self_conditioned": {"epochs": 30, "lr": 3e-4, "link_lr": 1e-3},
    }
    span = {"min_steps": 2, "max_steps": 20}
    return trained_once(tmp_path_factory, "trained", model=str(base), data=str(eight), stages=stages, span=span)


@pytest.fixture(scope="session")
def dense(tmp_path_factory, trained, eight):
    """This model knows the same episodes with up to three tokens in a thought."""
    stages = {
        "format_activation": {"epochs": 0},
        "hybridlink_activation": {"epochs": 150, "lr": 4e-3},
        "self_conditioned": {"epochs": 20, "lr": 3e-4, "link_lr": 3e-4},
    }
    values = {"model": str(trained), "data": str(eight), "span": {"min_steps": 1, "max_steps": 20}}
    return trained_once(tmp_path_factory, "dense", **values, tokens_per_thought=3, stages=stages)


@pytest.fixture(scope="session")
def lookahead(tmp_path_factory, base, eight):
    """This model knows the same episodes with merged thoughts. Its run's `hybridlink_activation` stage only drafts."""
    stages = {
        "format_activation": {"epochs": 220, "lr": 6e-3},
        "hybridlink_activation": {"epochs": 80, "lr": 6e-3},
        "self_conditioned": {"epochs": 100, "lr": 2e-3, "link_lr": 1e-3},
    }
    values = {"model": str(base), "data": str(eight), "span": {"max_steps": 20}, "stages": stages}
    link = {"link": "lookahead", "lookahead": {"width": 64, "layers": 1}, "tokens_per_thought": 4}
    return trained_once(tmp_path_factory, "lookahead", **values, **link)


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Return what it printed, or with `ok=False` its error message."""

    def run(*arguments, ok=True):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments)])
        if ok:
            assert stop.value.code == 0, stop.value.code
            return capsys.readouterr().out
        assert isinstance(stop.value.code, str) and "\n" not in stop.value.code, stop.value.code
        return stop.value.code

    return run


@pytest.fixture(scope="module")
def local_ray():
    """A module's runs share one Ray, which spares each its start."""
    ray.init("local", include_dashboard=False)
    yield
    ray.shutdown()


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.INFO, log.name)
    return caplog
