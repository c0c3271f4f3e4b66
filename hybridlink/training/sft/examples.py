"""From a run's data to gold episodes, and from those to the updates of a stage."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hybridlink.config.generation import Span
from hybridlink.data.sources import mixture
from hybridlink.data.toolbox import describe_tools
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.markup import default_system_prompt
from hybridlink.model.checkpoint import load_renderer, locate, read_agent_config
from hybridlink.model.hybrid import AgentConfig
from hybridlink.model.renderer import Renderer
from hybridlink.training.batching import micro_batches
from hybridlink.training.sft.config import SFTConfig, StageName
from hybridlink.training.sft.token_cache import CachedSource, Examples, Survey
from hybridlink.training.sharding import read_deepspeed_config
from hybridlink.training.tracking import check_trackers
from hybridlink.utils.console import log


@dataclass(frozen=True)
class Data:
    agent_config: AgentConfig
    examples: list[Examples]  # by density, then by source
    heldout: list[Examples]  # by density

    def for_stage(self, name: StageName) -> "Data":
        """After the first stage, a span takes a step for each chunk."""
        if name == "format_activation":
            return self
        return Data(
            self.agent_config, [part.dense() for part in self.examples], [part.dense() for part in self.heldout]
        )


@dataclass(frozen=True)
class Updates(Sequence[list[Episode]]):
    """The batches of a stage. One is read from the cache when its turn comes."""

    examples: Sequence[Examples]
    draws: list[list[tuple[int, int]]]  # (index in `examples`, row)

    def __len__(self) -> int:
        return len(self.draws)

    def __getitem__(self, index: int) -> list[Episode]:  # type: ignore[override]
        return [self.examples[source][row] for source, row in self.draws[index]]

    def lengths(self) -> list[list[int]]:
        return [[self.examples[source].lengths[row] for source, row in update] for update in self.draws]


def prepare(config: SFTConfig) -> Data:
    """Tokenise what the cache lacks. This needs no weights, so faults show before any are loaded."""
    check_trackers(config.report_to)
    if config.deepspeed:
        read_deepspeed_config(config.deepspeed)
    sources = [CachedSource(source, config) for source in config.data]
    surveys = [source.survey() for source in sources]
    folder = locate(config.model, weights=False)
    renderer, context = load_renderer(folder)
    history = (read_agent_config(folder) or AgentConfig()).recipe
    agent_config = describe(surveys, config).model_copy(update={"recipe": (*history, config.recipe("sft"))})
    by_source = [_by_density(source, renderer, agent_config, context) for source in sources]
    examples = [part for parts in zip(*by_source, strict=True) for part in parts]
    if not config.text_only and not any(any(part.latent_steps) for part in examples):
        raise InputError("data: no row has a <latent> span to train the link on; add some, or set text_only")
    next(mixture(config.data, [len(parts[0]) for parts in by_source], ""))  # refuses a faulty one
    heldout = []
    if config.validation:
        source = CachedSource(config.validation.data, config)
        if source.survey().formats != {agent_config.format}:
            raise InputError(
                f"validation.data: the training data is in the {agent_config.format} format, and this is not"
            )
        heldout = _by_density(source, renderer, agent_config, context)
    if config.chunking == "clause":  # or the chunks are only stand-ins, which a later stage cuts again
        check_span_bounds([one for part in examples for row in part.column("span_steps") for one in row], config.span)
    return Data(agent_config, examples, heldout)


def _by_density(source: CachedSource, renderer: Renderer, agent_config: AgentConfig, context: int) -> list[Examples]:
    """The same rows for each density, under the prompt that asks for it."""
    changes = [{"densities": (one,), "tokens_per_thought": one} for one in agent_config.densities] or [{}]
    variants = [source.examples(renderer, agent_config.model_copy(update=one), context) for one in changes]
    rows = sorted(set.intersection(*({*one.rows} for one in variants)))
    return [Examples(one.table, rows) for one in variants]


def check_span_bounds(steps: Sequence[int], span: Span) -> None:
    if outside := sum(not span.min_steps <= count <= (span.max_steps or count) for count in steps):
        message = "%d of %d spans could not be generated within `span` (%d to %d steps); the data's take %d to %d."
        log.warning(message, outside, len(steps), span.min_steps, span.max_steps, min(steps), max(steps))


def describe(surveys: Sequence[Survey], config: SFTConfig) -> AgentConfig:
    """How the trained model will be run: with the tools that its data calls, under the prompt that it saw most."""
    tools = sorted({tool for survey in surveys for tool in survey.tools})
    form, *others = {name for survey in surveys for name in survey.formats}
    if others:
        raise InputError("data: it has trajectories of both formats; convert all of it with one --format")
    system = config.system_prompt
    if system is None:
        system = sum((survey.system_prompts for survey in surveys), Counter[str | None]()).most_common(1)[0][0]
    if system is None and form == "paper":
        system = default_system_prompt(describe_tools(tools, config), latent=not config.text_only)
    return AgentConfig(
        format=form,
        text_only=config.text_only,
        tokens_per_thought=1 if config.text_only else config.tokens_per_thought,
        densities=config.densities,
        span=config.span,
        system_prompt=system,
        tools=tuple(tools),
    )


def plan_updates(examples: Sequence[Examples], config: SFTConfig, name: StageName) -> Updates:
    """The batches of a stage. They depend on the seed alone, not on the number of ranks.

    The densities take turns, and a row that comes again has the next one.
    """
    stage = config.schedule()[name]
    sources = len(config.data)
    sizes = [len(part) for part in examples[:sources]]
    if stage.limit and stage.limit < sum(sizes):
        sizes = [math.ceil(size * stage.limit / sum(sizes)) for size in sizes]
    stream = _in_turns(mixture(config.data, sizes, f"{config.seed} {name}"), sources, len(examples) // sources)
    draws, size = (
        [*itertools.islice(stream, math.ceil(stage.epochs * sum(sizes)))],
        stage.batch_size or config.batch_size,
    )
    return Updates(examples, [draws[start : start + size] for start in range(0, len(draws), size)])


def _in_turns(draws: Iterator[tuple[int, int]], sources: int, densities: int) -> Iterator[tuple[int, int]]:
    turns: dict[tuple[int, int], int] = {}
    for number, (source, row) in enumerate(draws):
        turn = turns[source, row] = turns.get((source, row), number) + 1
        yield source + sources * (turn % densities), row


def split_update(lengths: Sequence[int], config: SFTConfig, ranks: int, batch_size: int) -> list[list[list[int]]]:
    """[rank][pass] -> indices, of which there are none where a rank has no work. `batch_size` is a full update's."""
    size = config.micro_batch_size or (batch_size if config.micro_batch_tokens else 1)
    passes = min(math.ceil(batch_size / (size * ranks)), math.ceil(len(lengths) / ranks))
    return micro_batches(lengths, ranks, config.micro_batch_tokens or sum(lengths), passes)
