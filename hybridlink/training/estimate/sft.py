"""This module estimates what a HybridSFT run needs."""

import math
from collections.abc import Mapping, Sequence

from hybridlink.training.batching import balance
from hybridlink.training.estimate.memory import Rank
from hybridlink.training.estimate.plan import (
    GPUS_PER_NODE,
    MFU,
    PROCESS_RAM,
    Plan,
    choose_card,
    common_assumptions,
    training_seconds,
    with_overheads,
)
from hybridlink.training.sft.config import SFTConfig, StageName
from hybridlink.training.sft.examples import split_update
from hybridlink.training.sharding import choose_deepspeed
from hybridlink.training.throughput import FlopCounter

Lengths = Sequence[int]  # These are the lengths of an update's examples.

_TOP_TOKENS_BYTES = 64  # The teacher's likeliest tokens are stored beside each state.
_REMEDIES = (
    "gradient_checkpointing, a smaller micro_batch_tokens or max_length, ZeRO-3 or an -offload config, lora, "
    "or more GPUs"
)


def plan_sft(
    config: SFTConfig, stages: Mapping[StageName, Sequence[Lengths]], gpus: int, card_name: str | None = None
) -> Plan:
    """`stages` has the updates of each stage."""
    deepspeed = choose_deepspeed(config.deepspeed, gpus) if config.deepspeed else None
    rank, card = Rank.of(config, gpus, deepspeed), choose_card(card_name)
    counter, weights = FlopCounter.of(rank.backbone), 2 * rank.parameters
    nccl = gpus > 1 or deepspeed is not None
    seconds, loads = 0.0, []
    for name, updates in stages.items():
        passes = last_stage_passes(config) if name == "self_conditioned" else 1
        # The ranks run in lockstep, so an update takes as long as its busiest rank.
        busiest = [_busiest(update, gpus) for update in updates]
        if config.trains_link_alone(name):  # The lookahead link trains on stored states, which one pass has made.
            busiest = busiest[: _first_epoch(config, name, updates)] if config.link == "lookahead" else busiest
            seconds += sum(map(counter.forward, busiest)) / (MFU * card.flops)
            continue
        flops = sum(counter.forward([*lengths] * passes, sum(lengths)) for lengths in busiest)
        seconds += training_seconds(rank, card, flops, 1)
        loads.append((max(_largest_micro_batch(update, config, gpus) for update in updates), passes))
    positions, passes = max(loads, key=math.prod, default=(0, 1))
    updating = {"backward pass": rank.backward(positions, passes), "optimizer step": rank.step()}

    local = min(gpus, GPUS_PER_NODE)
    saves = min(config.keep_last + 1, max(len(updates) - 1 for updates in stages.values()) // config.save_every)
    stored_states = 0
    if config.link == "lookahead":  # This is an upper bound, as only the tokens that the model writes are stored.
        tokens = max(sum(map(sum, own[: _first_epoch(config, name, own)])) for name, own in stages.items())
        stored_states = tokens * (2 * rank.backbone.config.get_text_config().hidden_size + _TOP_TOKENS_BYTES)
    phases = {"loading": {"weights": float(weights)}, **updating}
    twice = f", which self-conditioning runs {'twice' if passes == 2 else f'up to {passes} times'}" * (passes > 1)
    return Plan(
        card,
        gpus,
        {name: with_overheads(parts, nccl=nccl) for name, parts in phases.items()},
        update_tensors=max(sum(parts.values()) for parts in updating.values()),
        host_ram=local * (PROCESS_RAM + rank.offloaded()) + weights,  # Rank 0 holds a whole model while it saves.
        disk=saves * rank.checkpoint() + (len(stages) + 2 * bool(config.validation)) * weights + stored_states,
        seconds=seconds,
        assumptions=[
            *common_assumptions(rank),
            f"Memory is for the data's largest micro-batch, of {positions:,} positions{twice}.",
        ],
        remedies=_REMEDIES,
    )


def last_stage_passes(config: SFTConfig) -> int:
    """Count the last stage's passes over an example. Each round of self-conditioning counts as a whole one."""
    if config.text_only or config.pause_tokens or config.link == "lookahead":
        return 1
    return 1 + config.stages.self_conditioned.rounds


def _first_epoch(config: SFTConfig, name: StageName, updates: Sequence[Lengths]) -> int:
    return math.ceil(len(updates) / max(1, config.schedule()[name].epochs))


def _busiest(update: Lengths, parts: int) -> Lengths:
    return max(([update[index] for index in share] for share in balance(update, parts)), key=sum)


def _largest_micro_batch(update: Lengths, config: SFTConfig, gpus: int) -> int:
    ranks = split_update(update, config, gpus, len(update))
    return max(sum(update[index] for index in part) for passes in ranks for part in passes)
