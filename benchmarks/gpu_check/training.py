"""These parts take three real steps of `train_sft.py` or `train_rl.py`, and judge them by their metrics."""

import functools
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
import yaml

from benchmarks.gpu_check import reward
from benchmarks.gpu_check.part import ROOT, Part
from benchmarks.gpu_check.scale import Scale, word
from hybridlink.config.backend import BackendName
from hybridlink.config.generation import SpanChanges
from hybridlink.model.devices import pick_device
from hybridlink.model.flash import flash_works
from hybridlink.training.estimate.micro_batches import fit_sft
from hybridlink.training.estimate.plan import Plan
from hybridlink.training.estimate.rl import plan_rl
from hybridlink.training.estimate.sft import plan_sft
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.sft.config import SFTConfig, Stages
from hybridlink.utils.files import write_jsonl

STEPS = 3
_TEMPLATE_TOKENS = 20  # The chat template puts this many tokens around a question.
GROUP = 4
RL_PROMPT = 24  # The learner computes a group's prompt once, so a long one would flatter its MFU.

Rows = list[dict[str, Any]]


def trajectories(scale: Scale) -> Rows:
    """Return one update's examples. Text and latent spans take turns, and the last span is near the end."""
    rng, size = random.Random(0), sum(scale.training.stretch) // 2

    def reply() -> str:
        count, rest = divmod(scale.reply - 2, 2 * size + 2)
        spans = (f"{_words(scale, rng, size)}<latent>{_words(scale, rng, size)}</latent>" for _ in range(count))
        return f"<think>{''.join(spans)}</think>{_words(scale, rng, rest)}"

    return [
        {"question": _question(scale, rng, scale.prompt), "rounds": [{"assistant": reply()}]}
        for _ in range(scale.batch)
    ]


def _question(scale: Scale, rng: random.Random, prompt: int) -> str:
    return "?" + _words(scale, rng, prompt - _TEMPLATE_TOKENS - 1)  # The first word would otherwise lose its space.


def _words(scale: Scale, rng: random.Random, count: int) -> str:
    return "".join(word(rng.randrange(len(scale.training.word_ids))) for _ in range(count))


def sft(part: Part) -> None:
    """Each update takes the same examples, as TRL's do. On a GPU the micro-batches are sized as by default."""
    config = sft_config(part)
    if not part.small:
        config = fit_sft(config.model_copy(update={"micro_batch_tokens": None}), 1)
    rows = _train(part, config)
    stages = {name: [row for row in rows if row["stage"] == name] for name in config.schedule()}
    first = stages["format_activation"]
    part.record(micro_batch_tokens=config.micro_batch_tokens, first_loss=first[0]["loss"], **_speed(first))
    part.check("three_steps_a_stage", all(len(own) == STEPS for own in stages.values()))
    part.check("loss_falls", first[-1]["loss"] < first[0]["loss"])


def rl(part: Part) -> None:
    config = rl_config(part)
    rows = _train(part, config)
    _check_rl(part, rows)
    part.record(**_speed(rows))
    whole = (row["forward_passes"] == config.rules.budget and row["latent_steps"] for row in rows)
    part.check("episodes_are_whole", all(whole))


def sync(part: Part) -> None:
    part.record(backend=part.backend)
    _check_rl(part, _train(part, sync_config(part)))


def _grpo(merged: bool, part: Part) -> None:
    """Time whole steps on the cycle model. Merged thoughts hold the same tokens in half the positions."""
    config = grpo_config(part, merged)
    rows = _train(part, config)
    _check_rl(part, rows)
    samples = [json.loads(line) for line in (config.output / "samples.jsonl").read_text().splitlines()]
    tokens = fmean(sample["text_tokens"] + sample["merged_tokens"] for sample in samples)
    part.record(step_seconds=min(row["seconds"] for row in rows[1:]), reply_tokens=tokens)
    part.check("replies_have_their_length", abs(tokens / part.scale.reply - 1) < 0.1)


grpo_text, grpo_merged = (functools.partial(_grpo, merged) for merged in (False, True))


def grpo_config(part: Part, merged: bool) -> RLConfig:
    scale = part.scale
    config = _rl_config(part, "cycle", "vllm_native", scale.batch // GROUP, scale.reply // (1 + merged))
    changes = {"span": SpanChanges(), "text_only": not merged}
    return config.model_copy(update={"rules": config.rules.model_copy(update=changes)})


def problems(scale: Scale, prompts: int) -> Rows:
    rng = random.Random(0)
    return [{"question": _question(scale, rng, RL_PROMPT), "answer": "0"} for _ in range(STEPS * prompts)]


def sft_config(part: Part) -> SFTConfig:
    scale = part.scale
    values = {"batch_size": scale.batch, "micro_batch_tokens": scale.micro_batch * scale.length, "system_prompt": ""}
    values |= {"stages": {name: {"epochs": STEPS} for name, stage in Stages() if stage.epochs}}
    return SFTConfig.model_validate(_settings(part, "training", trajectories(scale)) | values)


def rl_config(part: Part) -> RLConfig:
    return _rl_config(part, "training", "hf", part.scale.batch // GROUP, part.scale.length - RL_PROMPT)


def sync_config(part: Part) -> RLConfig:
    """Only with LoRA does a learner of this size fit on one GPU. All weights are sent, after the adapters are merged.

    A sleeping worker drops its weights, so any that did not arrive would show in the log-prob gap.
    """
    scale = part.scale
    values = {"lora": {"rank": 32, "alpha": 64}, "gradient_checkpointing": True}
    return _rl_config(part, "generating", part.backend, 2, 2 * scale.generating.stretch[1], compile=False, **values)


def _rl_config(part: Part, model: str, backend: BackendName, prompts: int, budget: int, **more: Any) -> RLConfig:
    scale = part.scale
    span = {"min_steps": 2, "max_steps": sum(scale.training.stretch) // 2}
    engine = {} if backend == "vllm_native" else {"cache_tokens": 5 * scale.batch * scale.length // 4}
    values = {
        "steps": STEPS,
        "prompts_per_step": prompts,
        "group_size": GROUP,
        "minibatches": 1,
        "micro_batch_tokens": 5 * scale.micro_batch * scale.length // 3,  # This leaves a tenth of an H100 free.
        "learners": 1,
        "rules": {"budget": budget, "max_context": scale.length + 1, "loop_window": 0, "span": span},
        "reward": {"functions": f"{reward.__file__}:{reward.noise.__name__}"},
        "rollout": {"backend": backend, "engine": engine, "weight_transport": "direct"},
    }
    return RLConfig.model_validate(_settings(part, model, problems(scale, prompts)) | values | more)


def plan(config: SFTConfig | RLConfig, scale: Scale) -> Plan:
    """Return what `--dry-run` says of the run."""
    if isinstance(config, RLConfig):
        return plan_rl(config, 1, 1, prompt=RL_PROMPT)
    return plan_sft(config, {name: [[scale.length] * scale.batch] for name in config.schedule()}, 1)


def _check_rl(part: Part, rows: Rows) -> None:
    part.record(sync_seconds=median(row["sync_seconds"] for row in rows))
    part.check("weights_go_from_device_to_device", not any(row["fallback_routes"] for row in rows))
    part.check("three_steps", [row["updates"] for row in rows] == [1] * STEPS and all(row["grad_norm"] for row in rows))
    bound = part.result_of("models")["bounds"]["logprob"]
    part.check("sampler_agrees_with_learner", all(row["logprob_gap"] <= bound for row in rows))


def _settings(part: Part, model: str, records: Rows) -> dict[str, Any]:
    work = part.folder / part.name
    shutil.rmtree(work, ignore_errors=True)
    write_jsonl(work / "data.jsonl", records)
    paths = {"model": part.model(model), "data": work / "data.jsonl", "output": work / "run"}
    return {key: str(path) for key, path in paths.items()} | {"compile": part.compile or None}


def _train(part: Part, config: SFTConfig | RLConfig) -> Rows:
    """Train, and return the run's metrics. Its weights are removed, as they would fill a small disk."""
    file, metrics = config.output.with_suffix(".yaml"), config.output / "metrics.jsonl"
    file.write_text(yaml.safe_dump(config.model_dump(mode="json")))
    script, readings = "train_rl.py" if isinstance(config, RLConfig) else "train_sft.py", [_gpu_memory_gib()]
    try:
        with subprocess.Popen([sys.executable, str(ROOT / script), "--config", str(file)]) as process:
            while process.poll() is None:
                readings.append(_gpu_memory_gib())
                time.sleep(0.1)
    finally:
        rows = [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
        part.record(metrics=rows)
        for folder in filter(Path.is_dir, config.output.glob("*")):
            shutil.rmtree(folder)
    if process.returncode:
        sys.exit(process.returncode)  # The trainer's error stays the log's last line.
    flash_works(pick_device())  # The trainer made this check in its own process, and here a failure is recorded.
    planned = plan(config, part.scale)
    part.record(estimated_gib=planned.update_tensors / 2**30, estimated_device_gib=planned.peak_gib)
    if not part.small:  # A CPU's peak is that of the whole process, which is not what was estimated.
        part.record(peak_gib=max(row["peak_memory_gib"] for row in rows), device_peak_gib=max(readings) - readings[0])
    return rows


def _gpu_memory_gib() -> float:
    """Return what all processes hold, as `nvidia-smi` shows it."""
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return (total - free) / 2**30


def _speed(rows: Rows) -> dict[str, float | None]:
    """The best step after the first counts, since the first warms up. Only a GPU whose peak is known has an MFU."""
    best = max(rows[1:], key=lambda row: row["tokens_per_second"])
    return {"tokens_per_second": best["tokens_per_second"], "mfu": best.get("mfu")}
