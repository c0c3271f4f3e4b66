"""From a run's data to gold episodes, and from those to the updates of a stage."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hybridlink.config.generation import Span
from hybridlink.data.chunks import condense
from hybridlink.data.sources import Source, mixture
from hybridlink.data.toolbox import describe_tools
from hybridlink.data.trajectories import Trajectory, gold_episode
from hybridlink.episode import Episode, Thought
from hybridlink.errors import InputError
from hybridlink.markup import default_system_prompt
from hybridlink.model.checkpoint import load_renderer, locate, read_agent_config
from hybridlink.model.hybrid import AgentConfig
from hybridlink.model.renderer import Renderer
from hybridlink.training.batching import balance
from hybridlink.training.sft.config import SFTConfig, StageName
from hybridlink.training.sft.losses import Loss, Terms
from hybridlink.training.sharding import read_deepspeed_config
from hybridlink.training.tracking import check_trackers
from hybridlink.utils.console import log


@dataclass(frozen=True)
class MicroBatch:
    """One rank's part of one forward pass."""

    episodes: list[Episode]
    counts: Terms  # of the whole update
    filler: bool  # the rank has no work, and runs these episodes only to stay in step with the others


@dataclass(frozen=True)
class Data:
    agent_config: AgentConfig
    examples: list[list[Episode]]  # by source
    heldout: list[Episode]
    condensed: "Data | None" = None  # the same, with a step for each chunk

    def for_stage(self, name: StageName) -> "Data":
        return self.condensed if self.condensed and name != "format_activation" else self


def prepare(config: SFTConfig) -> Data:
    """Read and tokenise all data. This needs no weights, so faults show before any are loaded."""
    check_trackers(config.report_to)
    if config.deepspeed:
        read_deepspeed_config(config.deepspeed)
    trajectories = [source.trajectories(config.python) for source in config.data]
    folder = locate(config.model, weights=False)
    renderer, context = load_renderer(folder)
    history = (read_agent_config(folder) or AgentConfig()).recipe
    agent_config = describe([row for rows in trajectories for row in rows], config)
    agent_config = agent_config.model_copy(update={"recipe": (*history, config.recipe("sft"))})
    examples = [
        tokenise(*pair, renderer, config, agent_config, context) for pair in zip(config.data, trajectories, strict=True)
    ]
    if not config.text_only and not any(episode.latent_steps for episodes in examples for episode in episodes):
        raise InputError("data: no row has a <latent> span to train the link on; add some, or set text_only")
    plan_updates(examples, config, next(iter(config.schedule())))  # refuses a faulty mixture
    heldout = []
    if config.validation:
        source = config.validation.data
        heldout = tokenise(source, source.trajectories(config.python), renderer, config, agent_config, context)
    *dense, dense_heldout = (
        condense(episodes, renderer, agent_config.tokens_per_thought) for episodes in (*examples, heldout)
    )
    _check_span_bounds([episode for episodes in dense for episode in episodes], config.span)
    return Data(agent_config, examples, heldout, Data(agent_config, dense, dense_heldout))


def _check_span_bounds(episodes: Sequence[Episode], span: Span) -> None:
    steps = [thought.steps for episode in episodes for thought in episode.of_type(Thought)]
    if outside := sum(not span.min_steps <= count <= (span.max_steps or count) for count in steps):
        message = "%d of %d spans could not be generated within `span` (%d to %d steps); the data's take %d to %d."
        log.warning(message, outside, len(steps), span.min_steps, span.max_steps, min(steps), max(steps))


def describe(trajectories: Sequence[Trajectory], config: SFTConfig) -> AgentConfig:
    """How the trained model will be run: with the tools that its data calls, under the prompt that it saw most."""
    tools = sorted({step.call.tool for trajectory in trajectories for step in trajectory.rounds() if step.call})
    system = config.system_prompt
    if system is None:
        system = Counter(trajectory.system for trajectory in trajectories).most_common(1)[0][0]
    if system is None:
        system = default_system_prompt(describe_tools(tools, config), latent=not config.text_only)
    return AgentConfig(
        text_only=config.text_only,
        tokens_per_thought=1 if config.text_only else config.tokens_per_thought,
        span=config.span,
        system_prompt=system,
        tools=tuple(tools),
    )


def tokenise(
    source: Source,
    trajectories: Sequence[Trajectory],
    renderer: Renderer,
    config: SFTConfig,
    agent_config: AgentConfig,
    limit: int,
) -> list[Episode]:
    """Rows that cannot be trained on are dropped and counted."""
    whole = [trajectory for trajectory in trajectories if not trajectory.has_empty_span]
    own_prompts = config.system_prompt is None
    as_text = set(random.Random(config.seed).sample(range(len(whole)), int(config.text_share * len(whole))))
    episodes = [
        gold_episode(
            row,
            renderer,
            (own_prompts and row.system) or agent_config.system_prompt,
            config.text_only or index in as_text,
        )
        for index, row in enumerate(whole)
    ]
    limit = min(limit, config.max_length)
    kept = [episode for episode in episodes if episode.length <= limit]
    report = f"{source.path}: {len(kept)} of {len(trajectories)} rows kept; "
    report += f"{len(episodes) - len(kept)} are over {limit} tokens (max_length), "
    report += f"{len(trajectories) - len(whole)} have an empty latent span"
    if not kept:
        raise InputError(report)
    log.info(report)
    return kept


def plan_updates(examples: Sequence[Sequence[Episode]], config: SFTConfig, name: StageName) -> list[list[Episode]]:
    """The batches of a stage. They depend on the seed alone, not on the number of ranks."""
    stage = config.schedule()[name]
    sizes = [len(episodes) for episodes in examples]
    if stage.limit and stage.limit < sum(sizes):
        sizes = [math.ceil(size * stage.limit / sum(map(len, examples))) for size in sizes]
    draws = itertools.islice(mixture(config.data, sizes, f"{config.seed} {name}"), math.ceil(stage.epochs * sum(sizes)))
    return batched([examples[source][row] for source, row in draws], stage.batch_size or config.batch_size)


def batched(episodes: Sequence[Episode], size: int) -> list[list[Episode]]:
    return [list(episodes[start : start + size]) for start in range(0, len(episodes), size)]


def split_micro_batches(update: Sequence[Episode], loss: Loss, parts: int) -> list[MicroBatch]:
    counts = loss.counts(update)
    shortest = min(update, key=lambda episode: episode.length)
    shares = balance([episode.length for episode in update], parts)
    return [MicroBatch([update[index] for index in share] or [shortest], counts, filler=not share) for share in shares]
