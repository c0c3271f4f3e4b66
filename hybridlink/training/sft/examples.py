"""This module turns a run's data into gold episodes, and those into the updates of a stage."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hybridlink import markup
from hybridlink.config.generation import Span
from hybridlink.data.sources import mixture
from hybridlink.data.toolbox import describe_tools
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.model.agent_config import AgentConfig, LookaheadConfig
from hybridlink.model.checkpoint import load_description, load_renderer, locate, read_agent_config
from hybridlink.model.renderer import Renderer
from hybridlink.model.schemas import schemas_to_store
from hybridlink.training.batching import micro_batches
from hybridlink.training.sft.config import SFTConfig, StageName
from hybridlink.training.sft.token_cache import CachedSource, Examples, SpanForm, Survey
from hybridlink.training.sharding import read_deepspeed_config
from hybridlink.training.tracking import check_trackers
from hybridlink.utils.console import log


@dataclass(frozen=True)
class Data:
    agent_config: AgentConfig  # The last stage's checkpoint gets this config.
    examples: list[Examples]  # Each source has one entry.
    heldout: list[Examples]  # This has the validation source, if there is one.
    untrained_anchors: tuple[str, ...] = ()  # The backbone has yet to learn these after stage 1.

    def for_stage(self, name: StageName) -> "Data":
        """Return the data with its spans in the form that the stage trains on."""
        form: SpanForm = "tokens" if name == "format_activation" else "chunks"
        if self.agent_config.lookahead:
            form = "tokens" if name == "self_conditioned" else "text"
        examples, heldout = ([replace(part, spans=form) for part in parts] for parts in (self.examples, self.heldout))
        return replace(self, examples=examples, heldout=heldout)

    def config_after(self, name: StageName, start: AgentConfig) -> AgentConfig:
        """Return the config of a stage's checkpoints. Before its last stage, a lookahead run thinks only in text."""
        if not self.agent_config.lookahead or name == "self_conditioned":
            return self.agent_config
        changes = {"text_only": True, "untrained_anchors": self.untrained_anchors}
        if name == "format_activation":  # The new link comes when there are states to fit it to.
            changes |= {"lookahead": start.lookahead, "tokens_per_thought": start.tokens_per_thought}
        return self.agent_config.model_copy(update=changes)


@dataclass(frozen=True)
class Updates(Sequence[list[Episode]]):
    """Each batch of a stage is read from the cache when its turn comes."""

    examples: Sequence[Examples]
    draws: list[list[tuple[int, int]]]  # A draw is an index into `examples` and a row.
    seed: int

    def __len__(self) -> int:
        return len(self.draws)

    def __getitem__(self, index: int) -> list[Episode]:  # type: ignore[override]
        rng = random.Random(f"{self.seed} {index}")
        return [replace(self.examples[source][row], draw=rng.random()) for source, row in self.draws[index]]

    def lengths(self) -> list[list[int]]:
        return [[self.examples[source].lengths[row] for source, row in update] for update in self.draws]


def prepare(config: SFTConfig) -> Data:
    """Tokenise what the cache lacks. This needs no weights, so faults show before any are loaded."""
    check_trackers(config.report_to)
    if config.deepspeed:
        read_deepspeed_config(config.deepspeed)
    sources = [CachedSource(source, config, f"data.{index}") for index, source in enumerate(config.data)]
    surveys = [source.survey() for source in sources]
    folder = locate(config.model, weights=False)
    renderer, context = load_renderer(folder)
    renderer = renderer.with_kwargs(config.chat_template_kwargs)
    start = read_agent_config(folder)
    recipe = (*(start.recipe if start else ()), config.recipe("sft"))
    agent_config = describe(surveys, config).model_copy(update={"recipe": recipe})
    examples = [source.examples(renderer, agent_config, context) for source in sources]
    needs_spans = "self_conditioned" in config.schedule() or config.link == "paper"
    if needs_spans and not config.text_only and not any(any(part.span_steps) for part in examples):
        raise InputError("data: no row has a <latent> span to train the link on; add some, or set text_only")
    heldout = []
    if config.validation:
        source = CachedSource(config.validation.data, config, "validation")
        if source.survey().formats != {agent_config.format}:
            raise InputError(
                f"validation.data: the training data is in the {agent_config.format} format, and this is not"
            )
        heldout = [source.examples(renderer, agent_config, context)]
    if config.link == "paper":
        span = _span_bounds([steps for part in examples for row in part.span_steps for steps in row], config.span)
        return Data(agent_config.model_copy(update={"span": span}), examples, heldout)
    link = {"lookahead": _lookahead(config, start, renderer, examples), "tokens_per_thought": config.tokens_per_thought}
    untrained = () if "format_activation" in config.schedule() else _untrained_anchors(folder, start)
    return Data(agent_config.model_copy(update=link), examples, heldout, untrained)


def _lookahead(
    config: SFTConfig, start: AgentConfig | None, renderer: Renderer, examples: Sequence[Examples]
) -> LookaheadConfig:
    """Keep the starting checkpoint's link, or describe a new one that writes the data's commonest tokens."""
    if start and start.lookahead and start.tokens_per_thought == config.tokens_per_thought:
        return start.lookahead
    if "hybridlink_activation" not in config.schedule():
        raise InputError("stages.hybridlink_activation: a new lookahead link needs this stage; give it some epochs")
    counts = sum((part.token_counts() for part in examples), Counter[int]())
    tokens = [token for token, _ in counts.most_common(config.lookahead.vocabulary)]
    return LookaheadConfig.of(renderer, tokens, width=config.lookahead.width, layers=config.lookahead.layers)


def _untrained_anchors(folder: Path, start: AgentConfig | None) -> tuple[str, ...]:
    if start:
        return start.untrained_anchors
    known = load_description(folder)[1].get_added_vocab()
    return tuple(anchor for anchor in markup.ANCHORS if anchor not in known)


def _span_bounds(steps: Sequence[int], span: Span) -> Span:
    """Widen the bounds that the user left at their defaults, so the model can generate the spans that it learns."""
    wider = {"min_steps": min([span.min_steps, *steps]), "max_steps": max([span.max_steps, *steps])}
    span = span.model_copy(update={key: wider[key] for key in wider.keys() - span.model_fields_set})
    if outside := sum(not span.min_steps <= count <= (span.max_steps or count) for count in steps):
        message = "%d of %d spans could not be generated within `span` (%d to %d steps); the data's take %d to %d."
        log.warning(message, outside, len(steps), span.min_steps, span.max_steps, min(steps), max(steps))
    return span


def describe(surveys: Sequence[Survey], config: SFTConfig) -> AgentConfig:
    """Say how the trained model will be run: with the tools that its data calls, under the prompt that it saw most."""
    tools = sorted({tool for survey in surveys for tool in survey.tools})
    form, *others = {name for survey in surveys for name in survey.formats}
    if others:
        raise InputError("data: it has trajectories of both formats; convert all of it with one --format")
    system = config.system_prompt
    if system is None:
        system = sum((Counter(dict(survey.system_prompts)) for survey in surveys), Counter[str | None]()).most_common(
            1
        )[0][0]
    if system is None and form == "paper":
        system = markup.default_system_prompt(describe_tools(tools, config), latent=not config.text_only)
    return AgentConfig(
        format=form,
        text_only=config.text_only,
        tokens_per_thought=1 if config.text_only else config.tokens_per_thought,
        confidence=config.confidence,
        span=config.span,
        system_prompt=system,
        tools=tuple(tools),
        tool_schemas=schemas_to_store(schema for survey in surveys for schema in survey.schemas),
    )


def plan_updates(examples: Sequence[Examples], config: SFTConfig, name: StageName) -> Updates:
    """Draw the batches of a stage. They depend on the seed alone, not on the number of ranks."""
    stage = config.schedule()[name]
    sizes = [*map(len, examples)]
    if stage.limit and stage.limit < sum(sizes):
        sizes = [math.ceil(size * stage.limit / sum(sizes)) for size in sizes]
    stream = mixture(config.data, sizes, f"{config.seed} {name}")
    draws = [*itertools.islice(stream, math.ceil(stage.epochs * sum(sizes)))]
    size = stage.batch_size or config.batch_size
    return Updates(examples, [draws[start : start + size] for start in range(0, len(draws), size)], config.seed)


def split_update(lengths: Sequence[int], config: SFTConfig, ranks: int, batch_size: int) -> list[list[list[int]]]:
    """Return indices by [rank][pass], with none where a rank has no work. `batch_size` is that of a full update."""
    size = config.micro_batch_size or (batch_size if config.micro_batch_tokens else 1)
    passes = min(math.ceil(batch_size / (size * ranks)), math.ceil(len(lengths) / ranks))
    return micro_batches(lengths, ranks, config.micro_batch_tokens or sum(lengths), passes)
