"""These tests train on a CPU as GPUs do: with bf16 weights, fp32 for those that learn, and autocast between them."""

from pathlib import Path

import pytest
import torch

from hybridlink.model.checkpoint import load_model
from hybridlink.model.weights import merged_weights
from hybridlink.training.rl.learner import Learner
from hybridlink.training.rl.losses import Sample
from hybridlink.training.rl.setup import prepare
from tests.support.in_process import LocalWorker
from tests.support.sft import settings
from tests.support.tiny import EIGHT, final_weights, gold, read_lines, rl_settings
from train_sft import train

TRAINERS = [f"hybridlink.training.{name}" for name in ("sft.trainer", "rl.learner", "rl.optimizer")]
WAYS = pytest.mark.parametrize(
    "changes", [{}, {"lora": {"rank": 2}, "gradient_checkpointing": True}], ids=["full", "lora"]
)


def use_bf16(monkeypatch):
    for module in ("hybridlink.model.devices", "rollout.distributed.worker", *TRAINERS):
        monkeypatch.setattr(f"{module}.training_dtype", lambda cpu_bf16: torch.bfloat16)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # This undoes what the trainer sets.


@WAYS
@pytest.mark.parametrize("tokens_per_thought", [1, 3])
def test_sft_in_bf16_follows_the_losses_of_fp32(base, eight, tmp_path, monkeypatch, changes, tokens_per_thought):
    train(settings(base, eight, tmp_path / "fp32", tokens_per_thought=tokens_per_thought, **changes))
    use_bf16(monkeypatch)
    train(settings(base, eight, tmp_path / "bf16", tokens_per_thought=tokens_per_thought, **changes))
    ours, theirs = ([row["loss"] for row in read_lines(tmp_path / name / "metrics.jsonl")] for name in ("bf16", "fp32"))
    assert ours == pytest.approx(theirs, rel=0.05) and ours != theirs
    assert {value.dtype for value in final_weights(tmp_path / "bf16").values()} == {torch.bfloat16}


@WAYS
def test_rl_in_bf16_keeps_sampler_and_learner_together(trained, eight, tmp_path, monkeypatch, changes):
    use_bf16(monkeypatch)
    config = rl_settings(trained, eight, tmp_path, lr=1e-3, kl=0.1, temperature=1, **changes)
    setup = prepare(config)
    learner, worker = (
        Learner(config.learner_settings, setup.folder, setup.agent_config, None, None),
        LocalWorker(config.worker_settings, setup.folder, setup.agent_config),
    )
    assignments = setup.prompts.draw(2)
    model = load_model(trained)
    assert {group[0].output for group in worker.generate(assignments, 0)} <= {gold(model, row).output for row in EIGHT}
    for _ in range(2):
        groups = worker.generate(assignments, 1)
        metrics = learner.update(
            [[Sample(episode, index - 1) for index, episode in enumerate(group)] for group in groups]
        )
        assert metrics["logprob_gap"] < 0.02 and metrics["grad_norm"] > 0
        worker.load_weights(merged_weights(learner.model, learner.dtype))
    assert worker.model.head.weight.dtype == torch.bfloat16 and learner.heldout_loss([gold(model, EIGHT[0])]) < 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU trains in bf16 anyway")
def test_cpu_bf16_takes_effect_where_the_cpu_has_the_instructions(base, eight, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    native = {"avx512_bf16", "amx_bf16"} & {*Path("/proc/cpuinfo").read_text().split()}
    expected = torch.bfloat16 if native else torch.float32
    train(settings(base, eight, tmp_path / "sft", cpu_bf16=True))
    assert {value.dtype for value in final_weights(tmp_path / "sft").values()} == {expected}
    for cpu_bf16, dtype in {True: expected, False: torch.float32}.items():
        config = rl_settings(tmp_path / "sft" / "final", eight, tmp_path / "rl", cpu_bf16=cpu_bf16)
        setup = prepare(config)
        assert Learner(config.learner_settings, setup.folder, setup.agent_config, None, None).dtype == dtype
        assert LocalWorker(config.worker_settings, setup.folder, setup.agent_config).model.head.weight.dtype == dtype
