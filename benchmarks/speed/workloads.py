"""Each comparison takes the model's folder and its size, and gives its sides, ours first."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed import jobs, lockstep, ours, stock, training
from benchmarks.speed.measuring import Work
from hybridlink.config.generation import EngineSettings
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model, load_renderer
from hybridlink.model.devices import pick_device, pick_dtype
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.links.paper import HybridLink
from rollout.loading import make_engine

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
        "latent": lambda: ours.thoughts(make_engine(model), batch, 1),
        "text": lambda: ours.text(make_engine(model), batch),
    }


def rl_step(folder: Path, size: Size) -> Sides:
    model, backbone = load_model(folder), _stock_model(folder)
    groups, link = jobs.rl_groups(model.renderer, size.prompts, size.samples), model.paper_link

    def engine(latency: float) -> Work:
        return _costed(model, ours.rollouts, groups, jobs.slow_tool(model.renderer, latency))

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


def scaling(folder: Path, size: Size) -> Sides:
    """The model has one narrow layer, so that the engine's own costs show."""
    narrow = {"num_hidden_layers": 1, "hidden_size": 32, "head_dim": 16, "intermediate_size": 64}
    config = AutoConfig.from_pretrained(folder, num_attention_heads=2, num_key_value_heads=1, **narrow)
    torch.manual_seed(0)
    renderer, backbone = load_renderer(folder)[0], AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = HybridModel(backbone, renderer.tokenizer, HybridLink(config.hidden_size), AgentConfig())

    def run(problems: int, passes: int) -> Callable[[], Work]:
        batch = jobs.text_jobs(renderer, problems, (32, 32), (passes, passes))
        return lambda: ours.thoughts(make_engine(model, EngineSettings(max_batch=size.rows // 2)), batch, 0.5)

    problems, passes = size.rows, size.new_tokens
    return {"base": run(problems, passes), "problems": run(10 * problems, passes), "length": run(problems, 10 * passes)}


def _text(folder: Path, rows: int, prompt: tuple[int, int], new: tuple[int, int]) -> Sides:
    model, backbone = load_model(folder), _stock_model(folder)
    batch = jobs.text_jobs(model.renderer, rows, prompt, new)
    return {
        "ours": lambda: _costed(model, ours.text, batch),
        "generate": lambda: stock.generate(backbone, batch),
        "continuous_batching": lambda: stock.continuous_batching(backbone, batch),
    }


def _costed(model: HybridModel, run: Callable[..., Work], *job: Any) -> Work:
    engine = make_engine(model)
    return ours.with_costs(engine, run(engine, *job))


def _stock_model(folder: Path) -> Any:
    device = pick_device()
    return AutoModelForCausalLM.from_pretrained(folder, dtype=pick_dtype(device)).to(device)


WORKLOADS = {run.__name__: run for run in (single, equal, mixed, latent_step, scaling, sft, rl_update, rl_step)}
