"""The comparisons. Each takes the model's folder and its size, and gives its sides, ours first."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed import jobs, lockstep, ours, stock, training
from benchmarks.speed.measuring import Work
from hybridlink.config.backend import VllmSettings
from hybridlink.config.generation import EngineSettings
from hybridlink.model.checkpoint import load_model, load_renderer
from hybridlink.model.devices import pick_device, pick_dtype
from hybridlink.model.hybrid import AgentConfig, HybridModel
from hybridlink.model.link import HybridLink
from rollout.backends.vllm_native.backend import NativeVllm
from rollout.envs.loop import AgentLoop

Sides = dict[str, Callable[[], Work]]


@dataclass(frozen=True)
class Size:
    rows: int = 32
    new_tokens: int = 128
    prompts: int = 8
    samples: int = 8
    updates: int = 2


def equal(folder: Path, size: Size) -> Sides:
    return _text(folder, size.rows, (32, 32), (size.new_tokens, size.new_tokens))


def mixed(folder: Path, size: Size) -> Sides:
    return _text(folder, size.rows, (8, 64), (size.new_tokens // 8, size.new_tokens))


def single(folder: Path, size: Size) -> Sides:
    return _text(folder, 1, (32, 32), (size.new_tokens, size.new_tokens))


def latent_step(folder: Path, size: Size) -> Sides:
    model = load_model(folder)
    batch = jobs.text_jobs(model.renderer, size.rows, (4, 4), (size.new_tokens // 2,) * 2)
    return {
        "latent": lambda: ours.thoughts(AgentLoop(model), batch, 1),
        "text": lambda: ours.text(AgentLoop(model), batch),
    }


def rl_step(folder: Path, size: Size) -> Sides:
    model, backbone = load_model(folder), _stock_model(folder)
    groups, link = jobs.rl_groups(model.renderer, size.prompts, size.samples), model.link
    assert link is not None

    def engine(latency: float) -> Work:
        return _costed(AgentLoop(model, [jobs.slow_tool(model.renderer, latency)]), ours.rollouts, groups)

    return {
        "ours": lambda: engine(0.2),
        "ours_zero_latency": lambda: engine(0),
        "lockstep": lambda: lockstep.rollouts(
            backbone, link, model.renderer, groups, jobs.slow_tool(model.renderer, 0.2)
        ),
    }


def sft(folder: Path, size: Size) -> Sides:
    renderer = load_renderer(folder)[0]
    episodes = training.examples(renderer, size.updates)
    trl = functools.partial(training.stock, folder, renderer, episodes)
    return {
        "ours": lambda: training.ours(folder, episodes),
        "trl_grouped": lambda: trl(train_sampling_strategy="group_by_length"),
        "trl_unpadded": lambda: trl(per_device_train_batch_size=1, gradient_accumulation_steps=training.BATCH),
    }


def rl_update(folder: Path, size: Size) -> Sides:
    model = load_model(folder)
    prompt, tool = jobs.rl_groups(model.renderer, 1, 0)[0].prompt, jobs.slow_tool(model.renderer, 0)
    episodes = training.group(model.renderer, prompt, tool.text, max(2, size.samples // 2))
    return {
        "ours": lambda: training.replay(model, [episodes]),
        "one_by_one": lambda: training.replay(model, [[episode] for episode in episodes]),
    }


def native(folder: Path, size: Size) -> Sides:
    """Half of our passes are latent steps, and all of vLLM's are text."""
    settings = EngineSettings(max_batch=size.rows, cache_tokens=size.rows * (size.new_tokens + 96))
    backend = NativeVllm(folder, VllmSettings(), settings, 512)
    from vllm import LLM

    device = pick_device()
    if device.type == "cuda":
        del os.environ["VLLM_USE_V2_MODEL_RUNNER"]  # the baseline gets the runner that vLLM prefers
    llm = LLM(
        str(folder),
        dtype=str(pick_dtype(device)).removeprefix("torch."),
        max_model_len=512,
        enforce_eager=device.type == "cpu",
        skip_tokenizer_init=True,
        **({"gpu_memory_utilization": 0.4} if device.type == "cuda" else {}),
    )
    batch = jobs.text_jobs(backend.model.renderer, size.rows, (32, 32), (size.new_tokens, size.new_tokens))

    def hybrid() -> Work:
        backend.reset_cache()
        return ours.one_span(AgentLoop(backend.model, (), settings, backend), batch, 0.5)

    return {"native": hybrid, "vllm": lambda: stock.vllm_text(llm, batch)}


def scaling(folder: Path, size: Size) -> Sides:
    """On one narrow layer, so that the engine's own costs show."""
    narrow = {"num_hidden_layers": 1, "hidden_size": 32, "head_dim": 16, "intermediate_size": 64}
    config = AutoConfig.from_pretrained(folder, num_attention_heads=2, num_key_value_heads=1, **narrow)
    torch.manual_seed(0)
    renderer, backbone = load_renderer(folder)[0], AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = HybridModel(backbone, renderer.tokenizer, HybridLink(config.hidden_size), AgentConfig())

    def run(problems: int, passes: int) -> Callable[[], Work]:
        batch = jobs.text_jobs(renderer, problems, (32, 32), (passes, passes))
        return lambda: ours.thoughts(AgentLoop(model, (), EngineSettings(max_batch=size.rows // 2)), batch, 0.5)

    problems, passes = size.rows, size.new_tokens
    return {"base": run(problems, passes), "problems": run(10 * problems, passes), "length": run(problems, 10 * passes)}


def _text(folder: Path, rows: int, prompt: tuple[int, int], new: tuple[int, int]) -> Sides:
    model, backbone = load_model(folder), _stock_model(folder)
    batch = jobs.text_jobs(model.renderer, rows, prompt, new)
    return {
        "ours": lambda: _costed(AgentLoop(model), ours.text, batch),
        "generate": lambda: stock.generate(backbone, batch),
        "continuous_batching": lambda: stock.continuous_batching(backbone, batch),
    }


def _costed(engine: AgentLoop, run: Callable[[AgentLoop, Any], Work], job: Any) -> Work:
    return ours.with_costs(engine, run(engine, job))


def _stock_model(folder: Path) -> Any:
    device = pick_device()
    return AutoModelForCausalLM.from_pretrained(folder, dtype=pick_dtype(device)).to(device)


WORKLOADS = {one.__name__: one for one in (single, equal, mixed, latent_step, scaling, sft, rl_update, native, rl_step)}
