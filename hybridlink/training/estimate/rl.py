"""This module estimates what a HybridRL run needs."""

import math
from collections.abc import Iterable
from pathlib import Path

import torch

from hybridlink.config.loader import read_yaml, validate
from hybridlink.data.problems import Problem
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.backbone import bytes_per_position, context_length
from hybridlink.model.checkpoint import load_description, locate
from hybridlink.training.estimate.memory import GIB, Parts, Rank, skeleton
from hybridlink.training.estimate.plan import (
    CUDA_CONTEXT,
    GPUS_PER_NODE,
    MFU,
    PROCESS_RAM,
    Plan,
    choose_card,
    common_assumptions,
    training_seconds,
    with_overheads,
)
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.sharding import choose_deepspeed
from hybridlink.training.throughput import Card, FlopCounter
from hybridlink.utils.console import log
from hybridlink.utils.installation import RECIPES

_PROMPT = 500  # A typical prompt has this many positions.
_TEMPLATE = 32  # A chat template adds at most this many positions to each message.
_LATENT_SHARE = 0.35
_BANDWIDTH_SHARE = 0.5
_DECODING = 2 * GIB  # An engine's logits, prefill activations and CUDA graphs take this much.
_ASLEEP = 1 * GIB  # A sleeping worker keeps this much on the GPU.
_REMEDIES = (
    "a smaller rollout.engine.cache_tokens or rollout.vllm.gpu_memory_utilization if the rollouts are the peak, "
    "and otherwise gradient_checkpointing, a smaller micro_batch_tokens and rules.max_context, ZeRO-3 or an "
    "-offload config, lora, or more GPUs"
)


def before_sft(config: RLConfig) -> tuple[RLConfig, AgentConfig | None]:
    """If SFT has yet to write the model, return the config with SFT's base model, and the agent that SFT will make."""
    model = Path(config.model)
    if (model / "config.json").exists() or (model / "final").exists():
        return config, None
    run = model.parent if model.name == "final" else model
    recipes = [path for folder in (Path("configs"), RECIPES) for path in sorted(folder.glob("sft/*.yaml"))]
    for path in filter(Path.exists, [run / "config.yaml", *recipes]):
        values = read_yaml(path)
        if "model" in values and (path.parent == run or Path(str(values.get("output"))).resolve() == run.resolve()):
            log.info("%s is not there yet. Planning with %s, from which %s starts.", model, values["model"], path)
            taught = {key: values[key] for key in ("text_only", "span") if key in values}
            earlier, _ = before_sft(config.model_copy(update={"model": str(values["model"])}))
            return earlier, validate(AgentConfig, taught, str(path))
    return config, None


def longest_prompt(config: RLConfig, agent_config: AgentConfig, problems: Iterable[Problem]) -> int | None:
    """Return a bound on the positions of an episode that the model does not generate, or None if tools may add any."""
    if agent_config.tools or config.environment:
        return None
    tokenizer = load_description(locate(config.model, weights=False))[1]

    def positions(problem: Problem) -> int:
        prompt = problem.prompt()
        texts = [prompt] if isinstance(prompt, str) else [str(message) for message in prompt]
        texts.append(problem.system_prompt(config.system_prompt) or agent_config.system_prompt or "")
        return sum(len(tokenizer.encode(text)) + _TEMPLATE for text in texts)

    return max(map(positions, problems))


def plan_rl(
    config: RLConfig, learners: int, workers: int, card_name: str | None = None, prompt: int | None = None
) -> Plan:
    """With `prompt`, from `longest_prompt`, an episode is at most that and its budget, and may not fill the context."""
    card = choose_card(card_name)
    rank, rollout = Rank.of(config, learners, choose_deepspeed(config.deepspeed, learners)), config.rollout
    weights, width = 2 * rank.parameters, rollout.gpus_per_worker
    context = min(config.rules.max_context or math.inf, context_length(rank.backbone.config))
    budget = max(source.rules(config.rules).budget for source in config.data)
    passes = min(budget, context) / 2
    context = min(context, prompt + budget) if prompt else context
    length = min(_PROMPT + passes, context)
    episodes = config.prompts_per_step * config.group_size

    frozen = {"frozen models": _frozen_weights(config, weights)}
    asleep = {"sleeping worker": _ASLEEP * rollout.colocate}
    longest_update = math.ceil(episodes / config.minibatches / learners) * context
    positions = int(min(max(config.micro_batch_tokens, context), longest_update))
    processes, nccl = 1 + rollout.colocate * (1 + (width > 1)), rank.deepspeed is not None
    resident = rank.state() | frozen if rollout.colocate else {}
    worker, cached, faults = _worker(config, rank, card, int(context), sum(resident.values()))
    # The learner empties torch's cache before each rollout, and a worker's memory does not come and go.
    overheads = with_overheads({}, processes, nccl and rollout.colocate)
    scored = min(positions, math.ceil(positions / context) * budget) if prompt else positions
    backward = rank.backward(positions, 1 + config.latent_rounds, scored)
    updates = {"backward pass": backward, "optimizer step": rank.step()}
    phases = {
        "loading": with_overheads({"weights": weights}, nccl=nccl) | frozen,
        **{name: with_overheads(parts, processes, nccl) | frozen | asleep for name, parts in updates.items()},
        "rollouts": resident | worker | overheads,
    }

    # A worker's batch is bounded by its cache. Each step reads the weights and that cache, and the longest episode's
    # last steps run nearly alone.
    batch = max(1, min(rollout.engine.max_batch, episodes / workers, cached / length))
    position = bytes_per_position(rank.backbone.config, torch.bfloat16)
    steps = episodes / workers * passes / batch + passes
    read = steps * weights + episodes / workers * passes * (length - passes / 2) * position
    rolling_out = read / (width * _BANDWIDTH_SHARE * card.bandwidth)
    flops = episodes * FlopCounter.of(rank.backbone).forward([int(length)], int(passes))
    replays = config.learner_settings.off_policy + bool(config.kl) + bool(config.distillation)
    updating = training_seconds(rank, card, flops * (1 + config.latent_rounds), learners)
    updating += replays * flops / (learners * MFU * card.flops)

    gpus = max(learners, workers * width) if rollout.colocate else learners + workers * width
    local = min(learners, GPUS_PER_NODE)
    latents = episodes * passes * _LATENT_SHARE * 2 * rank.backbone.config.get_text_config().hidden_size
    # The driver and Ray's store hold a step's latents too. Rank 0 holds a whole model while it saves.
    ram = (2 * min(gpus, GPUS_PER_NODE) + 1) * PROCESS_RAM + local * rank.offloaded() + (local + 2) * latents + weights
    saves = min(config.keep_last + 1, math.ceil(config.steps / config.save_every))
    return Plan(
        card,
        gpus,
        phases,
        update_tensors=max(sum((parts | frozen).values()) for parts in updates.values()),
        host_ram=ram,
        disk=saves * rank.checkpoint() + (1 + 2 * bool(config.validation)) * weights,
        seconds=config.steps * (rolling_out + updating if rollout.colocate else max(rolling_out, updating)),
        assumptions=[
            *common_assumptions(rank),
            f"Memory is for the worst case, micro-batches of {positions:,} positions.",
            f"An episode has a prompt of {_PROMPT} positions and takes {passes:,.0f} passes, half of what it may; "
            f"{_LATENT_SHARE:.0%} are latent steps. Tools take no time.",
            f"Decoding reads memory at {_BANDWIDTH_SHARE:.0%} of the card's bandwidth. "
            f"A worker caches {cached:,.0f} positions, and runs {batch:.0f} episodes at once.",
        ],
        remedies=_REMEDIES,
        faults=faults,
    )


def _frozen_weights(config: RLConfig, weights: int) -> float:
    """Return the bytes of the KL's reference and the teacher, which are one model unless a teacher is named."""
    if config.distillation and config.distillation.teacher:
        return weights * bool(config.kl) + 2 * skeleton(config.distillation.teacher).num_parameters()
    return weights * bool(config.kl or config.distillation)


def _worker(
    config: RLConfig, rank: Rank, card: Card, context: int, taken: float
) -> tuple[Parts, float, tuple[str, ...]]:
    """Return what a worker holds on its first GPU, the positions that it can cache, and why it could not start."""
    rollout, weights, memory = config.rollout, 2 * rank.parameters, card.memory_gib * GIB
    position, width = bytes_per_position(rank.backbone.config, torch.bfloat16), rollout.gpus_per_worker
    parts: Parts = {}
    caches: dict[str, float] = {}  # Each cache's positions are listed under the key that decides them.
    if rollout.backend == "vllm_native" and (stated := rollout.engine.cache_tokens):  # It replaces vLLM's share.
        parts |= {"worker": weights / width + _DECODING, "KV cache": stated * position / width}
        caches["rollout.engine.cache_tokens"] = stated
    elif rollout.backend != "hf":
        share = parts["vLLM's share"] = rollout.vllm.gpu_memory_utilization * memory
        caches["rollout.vllm.gpu_memory_utilization"] = max(0, width * (share - _DECODING) - weights) / position
    if rollout.backend != "vllm_native":
        parts["worker"] = weights + _DECODING
        free = memory - taken - sum(parts.values()) - 2 * CUDA_CONTEXT
        cached = caches["rollout.engine.cache_tokens"] = rollout.engine.cache_tokens or max(0, free) / 2 / position
        parts["KV cache"] = cached * position
    faults = tuple(
        f"A worker can cache {cached:,.0f} positions, and an episode may take {context:,}: raise {option}, "
        "or lower rules.max_context."
        for option, cached in caches.items()
        if cached < context
    )
    return parts, min(caches.values()), faults
