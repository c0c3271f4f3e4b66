"""These tests stop and resume SFT runs, and cover what a first run on GPUs would meet."""

import functools
import os
import signal
from datetime import timedelta

import pytest
import torch
from safetensors.torch import load_file
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from hybridlink.errors import RunStopped
from hybridlink.model.checkpoint import load_model
from hybridlink.model.weights import trainable
from hybridlink.training import compiling
from hybridlink.training.sft import launch, trainer
from hybridlink.training.sft.trainer import StageTrainer
from tests.support.sft import STAGES, seeded_metrics, settings, terminated
from tests.support.tiny import (
    FAMILIES,
    assert_same_weights,
    free_port,
    make_tokenizer,
    read_lines,
)
from train_sft import train

FIRST_ONLY = {STAGES[0]: {"epochs": 2, "lr": 1e-3}, STAGES[1]: {"epochs": 0}, STAGES[2]: {"epochs": 0}}


@pytest.fixture(scope="module")
def straight(base, eight, tmp_path_factory):
    train(config := settings(base, eight, tmp_path_factory.mktemp("straight"), stages=FIRST_ONLY))
    return config.output


@pytest.mark.parametrize("change", [{"micro_batch_size": 1}, {"micro_batch_tokens": 200}], ids=str)
def test_a_run_resumes_with_other_micro_batches(base, eight, tmp_path, straight, change):
    terminated(settings(base, eight, tmp_path, stages=FIRST_ONLY), STAGES[0], 2)
    train(settings(base, eight, tmp_path, stages=FIRST_ONLY, **change))
    resumed, expected = ([row["loss"] for row in seeded_metrics(run)] for run in (tmp_path, straight))
    assert resumed == pytest.approx(expected, rel=1e-4)
    assert_same_weights(tmp_path, straight, tolerance=2e-4)


def test_sigterm_saves_at_once_and_the_resumed_run_makes_up_for_the_validation(base, eight, tmp_path, monkeypatch):
    validation = {"data": {"path": str(eight), "limit": 2}, "every": 2, "rules": {"budget": 5}}
    more = {"validation": validation, "python": {"sandbox": "monty"}}
    train(settings(base, eight, tmp_path / "straight", **more))
    config = settings(base, eight, tmp_path / "run", **more)
    for stage, step in [(STAGES[0], 2), (STAGES[0], 4)]:
        assert f"in {stage}, step {step}" in terminated(config, stage, step)
        assert "eval_loss" not in read_lines(config.output / "metrics.jsonl")[-1]

    def killed_with_its_tools(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        return [1.0]

    with monkeypatch.context() as patch, pytest.raises(RunStopped, match=f"in {STAGES[2]}, step 2"):
        patch.setattr("eval.runner.in_memory.validation_scores", killed_with_its_tools)
        train(config)
    assert not (config.output / "best").exists()
    train(config)
    assert seeded_metrics(config.output) == seeded_metrics(tmp_path / "straight")
    assert_same_weights(config.output, tmp_path / "straight", tolerance=0)


def test_sigterm_in_a_stages_last_update_starts_no_other_stage(base, eight, tmp_path):
    assert f"after {STAGES[0]}" in terminated(settings(base, eight, tmp_path), STAGES[0], 4)
    assert (tmp_path / "stages" / STAGES[0]).exists() and len(read_lines(tmp_path / "metrics.jsonl")) == 4


def test_one_process_trains_on_a_node_with_several_gpus(base, eight, tmp_path, monkeypatch, straight):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    arguments = trainer._Arguments
    monkeypatch.setattr(trainer, "_Arguments", lambda **values: arguments(**values | {"use_cpu": False}))
    train(settings(base, eight, tmp_path, stages=FIRST_ONLY))
    assert seeded_metrics(tmp_path) == seeded_metrics(straight)


def test_ranks_wait_for_hours_for_one_that_saves(monkeypatch):
    for name, value in {
        "LOCAL_RANK": 0,
        "RANK": 0,
        "WORLD_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }.items():
        monkeypatch.setenv(name, str(value))
    with launch.process_group():
        timeout = torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    assert timeout > timedelta(hours=2)


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_a_vision_tower_is_frozen_and_kept_so_that_all_that_trains_has_a_gradient(eight, tmp_path, monkeypatch, lora):
    tokenizer = make_tokenizer()
    text = FAMILIES["gemma3_text"] | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32, "patch_size": 8}, mm_tokens_per_image=4
    )
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    without, run = set(), StageTrainer.training_step

    def checking(self, *arguments):
        loss = run(self, *arguments)
        without.update(name for name, weight in trainable(self.model).items() if weight.grad is None)
        return loss

    monkeypatch.setattr(StageTrainer, "training_step", checking)
    train(settings(tmp_path / "base", eight, tmp_path / "run", lora=lora))
    before, after = (
        load_file(folder / "model.safetensors") for folder in (tmp_path / "base", tmp_path / "run" / "final")
    )
    assert not without and {*before} == {*after}
    assert (
        {name for name in before if torch.equal(before[name], after[name])}
        >= {name for name in before if "vision" in name}
        > set()
    )
    assert load_model(tmp_path / "run").packs


def test_compile_falls_back_where_the_compiler_does_not_work(base, eight, tmp_path, monkeypatch, straight, logged):
    def broken(graph, inputs):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(compiling.torch, "compile", functools.partial(torch.compile, backend=broken))
    train(settings(base, eight, tmp_path, stages=FIRST_ONLY, compile=True))
    assert "no C compiler" in logged.text and seeded_metrics(tmp_path) == seeded_metrics(straight)


def test_help_lists_the_keys(cli):
    assert all(words in cli("sft", "--help") for words in ("micro_batch_tokens", "stages.self_conditioned.link_lr"))


@pytest.mark.parametrize(("own", "decoder"), [(None, 0.25), (2, 2)])
def test_the_weights_scale_the_link_and_decoder_losses_alone(base, eight, tmp_path, own, decoder):
    train(settings(base, eight, tmp_path, tokens_per_thought=3, link_loss_weight=0.25, decoder_loss_weight=own))
    rows = [row for row in read_lines(tmp_path / "metrics.jsonl") if "decoder_loss" in row]
    weighted = [row["text_loss"] + 0.25 * row["link_loss"] + decoder * row["decoder_loss"] for row in rows]
    assert len(rows) == 8 and [row["loss"] for row in rows] == pytest.approx(weighted, rel=1e-4)
