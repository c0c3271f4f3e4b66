"""Training data is tokenised once and in parallel into Arrow files that every rank memory-maps."""

import dataclasses
import functools
import json
import logging
import random
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import datasets
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features, List, Value
from filelock import FileLock
from pydantic import BaseModel

from hybridlink.data.chunks import condense
from hybridlink.data.fingerprint import data_digest
from hybridlink.data.sources import GENERATED, Source
from hybridlink.data.trajectories import Trajectory, gold_episode, load_trajectory
from hybridlink.episode import Episode, Observation, Prompt, Segment, Text, Thought
from hybridlink.errors import InputError
from hybridlink.markup import FormatName
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.renderer import Renderer
from hybridlink.model.schemas import schemas_to_store, tool_schemas
from hybridlink.training.sft.config import SFTConfig
from hybridlink.utils.console import log
from hybridlink.utils.digests import package_digest, value_digest
from hybridlink.utils.files import new_folder, read_json, write_json
from tools.base import PLAIN_TOOLS, Schema
from tools.sandbox.cores import usable_cores

_ROWS_PER_PROCESS = 2000  # Fewer rows do not pay for starting a process.
_MOST_PROCESSES = 32
_KINDS = (Prompt, Text, Thought, Observation)
_NUMBERS = List(Value("int32"))
_FEATURES = Features(
    {
        "kinds": _NUMBERS,  # A row has an entry for each segment in this column and the next two.
        "ids": List(_NUMBERS),
        "chunks": List(_NUMBERS),
        "length": Value("int32"),
        "written": Value("int32"),
        "latent_tokens": Value("int32"),
        "span_steps": _NUMBERS,  # A span takes a step for each chunk.
    }
)


# A span takes a latent step for each of its tokens or for each of its chunks, or it is written out as plain text.
SpanForm = Literal["tokens", "chunks", "text"]


@dataclass
class Example(Episode):
    """An example is a gold episode from the cache. Its segments have ids and no text."""

    key: str = ""  # This is the same whenever the row is read.
    draw: float = 0.5  # A loss makes its random choices by this number, which is new each time that the row is drawn.


def as_text(episode: Episode) -> Episode:
    """Return a gold episode with its thoughts written out as plain text, without their two anchors."""
    segments: list[Segment] = []
    for part in episode.segments:
        if isinstance(part, Thought):
            part = Text(segments.pop().ids[:-1] + part.ids, "")  # The text before a thought ends with `<latent>`.
        segments.append(part)
    return dataclasses.replace(episode, segments=segments)


@dataclass(frozen=True, eq=False)
class Examples(Sequence[Example]):
    """These are the rows of one source that can be trained on. A row is read from disk when it is asked for."""

    name: str
    table: Dataset
    rows: list[int]
    spans: SpanForm = "tokens"

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        row = self.table[self.rows[index]]
        segments = [self._segment(*parts) for parts in zip(row["kinds"], row["ids"], row["chunks"], strict=True)]
        if self.spans == "text":
            segments = as_text(Episode(segments)).segments
        return Example(segments, "eos", key=self.key(index))

    def _segment(self, kind: int, ids: list[int], chunks: list[int]) -> Segment:
        if _KINDS[kind] is Thought:
            return Thought(ids=ids, chunks=chunks if self.spans == "chunks" else [])
        return Observation(ids, "", "") if _KINDS[kind] is Observation else _KINDS[kind](ids, "")  # type: ignore

    def key(self, index: int) -> str:
        return f"{self.name}.{index}"

    def _column(self, name: str) -> list[Any]:
        values = self.table.data.column(name).to_pylist()
        return [values[row] for row in self.rows]

    @functools.cached_property
    def span_steps(self) -> list[list[int]]:
        """Each row has the number of chunks in each of its spans."""
        return self._column("span_steps")

    @functools.cached_property
    def written(self) -> list[int]:
        """Each row has the number of tokens that the model writes."""
        return self._column("written")

    @functools.cached_property
    def lengths(self) -> list[int]:
        columns = zip(self._column("length"), self._column("latent_tokens"), self.span_steps, strict=True)
        return [
            length + {"tokens": 0, "chunks": sum(steps) - tokens, "text": -2 * len(steps)}[self.spans]
            for length, tokens, steps in columns
        ]

    def token_counts(self) -> Counter[int]:
        """Count how often the model writes each token."""
        counts: Counter[int] = Counter()
        for batch in self.table.with_format("arrow").iter(batch_size=1000):
            is_written = pc.is_in(pc.list_flatten(batch["kinds"]), pa.array([*map(_KINDS.index, (Text, Thought))]))
            found = pc.list_flatten(pc.list_flatten(batch["ids"]).filter(is_written)).value_counts()
            counts.update(dict(zip(found.field("values").to_pylist(), found.field("counts").to_pylist(), strict=True)))
        return counts


class Survey(BaseModel):
    """These properties of a source decide how the trained model is run."""

    tools: set[str]
    system_prompts: list[tuple[str | None, int]]  # Each prompt has the number of its rows.
    formats: set[FormatName]
    schemas: tuple[Schema, ...]

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory]) -> "Survey":
        """In the chat format a run brings its own tools, so only the built-in ones count."""
        tools = {step.call.tool for row in trajectories for step in row.rounds() if step.call}
        built_in = tool_schemas(PLAIN_TOOLS)
        tools |= {schema["function"]["name"] for row in trajectories for schema in row.schemas if schema in built_in}
        return cls(
            tools=tools,
            system_prompts=[*Counter(row.system for row in trajectories).items()],
            formats={row.format_name for row in trajectories},
            schemas=schemas_to_store(schema for row in trajectories for schema in row.schemas),
        )


class CachedSource:
    """A source is parsed only if the cache lacks what is asked for."""

    def __init__(self, source: Source, config: SFTConfig, name: str) -> None:
        self._source, self._config, self._name = source, config, name
        self._warnings: list[str] = []
        self._key = [package_digest(), source.model_dump(mode="json", exclude={"weight", "scorer"}), self._digest()]

    def survey(self) -> Survey:
        def build(folder: Path) -> dict[str, Any]:
            return {"survey": Survey.of(self._trajectories).model_dump(mode="json"), "warnings": self._warnings}

        _, record = _cached(["survey", self._key], build)
        for warning in record["warnings"]:
            if warning not in self._warnings:  # A restart reports the dropped rows too.
                log.warning("%s", warning)
        return Survey(**record["survey"])

    def examples(self, renderer: Renderer, agent_config: AgentConfig, context: int) -> Examples:
        """Rows that cannot be trained on are dropped and counted."""
        config = self._config
        # A lookahead link cuts its own chunks.
        chunk_size = agent_config.tokens_per_thought if config.link == "paper" else 1
        key = [
            "tokens",
            self._key,
            _renderer_key(renderer),
            [
                agent_config.system_prompt,
                config.system_prompt,
                config.chat_template_kwargs,
                config.text_only,
                chunk_size,
            ],
            config.text_share and [config.text_share, config.seed],
        ]
        folder, record = _cached(
            key, functools.partial(self._tokenise, renderer, agent_config.system_prompt, chunk_size)
        )
        parts = [Dataset.from_file(str(path)) for path in sorted(folder.glob("*.arrow"))]
        table = datasets.concatenate_datasets(parts) if parts else Dataset.from_dict({"length": []})
        limit = min(context, config.max_length)
        rows = [row for row, length in enumerate(table.data.column("length").to_pylist()) if length <= limit]
        report = f"{self._source.path}: {len(rows)} of {record['rows']} rows kept; "
        cause = "max_length" if config.max_length <= context else "the model's context"
        report += f"{len(table) - len(rows)} are over {limit} tokens ({cause}), "
        report += f"{record['rows'] - len(table)} have an empty latent span"
        if 2 * len(rows) < max(record["rows"], 1):
            raise InputError(f"{report}. Most rows would be lost, so nothing was trained; shorten or filter them")
        log.info("%s", report)
        return Examples(self._name, table, rows)

    def _tokenise(self, renderer: Renderer, system: str | None, chunk_size: int, folder: Path) -> dict[str, Any]:
        config = self._config
        whole = [trajectory for trajectory in self._trajectories if not trajectory.has_empty_span]
        as_text = set(random.Random(config.seed).sample(range(len(whole)), int(config.text_share * len(whole))))
        rows = {
            # They are stored as JSON with escapes, since Arrow takes no lone surrogate.
            "trajectory": [json.dumps(row.model_dump()) for row in whole],
            "text_only": [config.text_only or index in as_text for index in range(len(whole))],
        }
        processes = min(len(whole) // _ROWS_PER_PROCESS, len(usable_cores()), _MOST_PROCESSES)
        if whole:
            # The processes map a file. Each would be sent its own copy of a table in memory.
            Dataset.from_dict(rows).save_to_disk(folder / "rows")
            Dataset.load_from_disk(folder / "rows").map(
                functools.partial(_tokenised, renderer, system, config.system_prompt is None, chunk_size),
                batched=True,
                batch_size=250,
                remove_columns=[*rows],
                features=_FEATURES,
                cache_file_name=str(folder / "tokens.arrow"),
                new_fingerprint="tokens",  # The folder's name is the fingerprint.
                num_proc=processes if processes > 1 else None,
                desc=f"Tokenising {self._source.path}",
            )
            shutil.rmtree(folder / "rows", ignore_errors=True)  # NFS keeps a file that is still mapped.
        return {
            "rows": len(self._trajectories),
            "files": {path.name: path.stat().st_size for path in folder.glob("*.arrow")},
        }

    @functools.cached_property
    def _trajectories(self) -> list[Trajectory]:
        with _noted(self._warnings):
            return self._source.trajectories(self._config.python)

    def _digest(self) -> str:
        source = self._source
        if source.path == GENERATED:
            return self._config.python.model_dump_json()
        # A pipe has no digest, and can be read only once.
        return data_digest(source.path, source.config, source.split) or value_digest([*map(ascii, self._trajectories)])


def _tokenised(
    renderer: Renderer, system: str | None, own_prompts: bool, chunk_size: int, batch: Any
) -> dict[str, list[Any]]:
    episodes = []
    for text, text_only in zip(batch["trajectory"], batch["text_only"], strict=True):
        row = load_trajectory(json.loads(text))
        episodes.append(gold_episode(row, renderer, (own_prompts and row.system) or system, text_only))
    dense = condense(episodes, renderer, chunk_size)
    return {
        "kinds": [[_KINDS.index(type(part)) for part in episode.segments] for episode in dense],
        "ids": [[part.ids for part in episode.segments] for episode in dense],
        "chunks": [
            [part.chunks if isinstance(part, Thought) else [] for part in episode.segments] for episode in dense
        ],
        "length": [episode.length for episode in episodes],
        "written": [episode.kv_positions for episode in episodes],
        "latent_tokens": [episode.latent_steps for episode in episodes],
        "span_steps": [[thought.steps for thought in episode.of_type(Thought)] for episode in dense],
    }


def _cached(key: Any, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """Return the folder of `key` and the record that `build` gave on filling it. A damaged folder is built again."""
    name = value_digest(key)
    folder = Path(datasets.config.HF_DATASETS_CACHE, "hybridlink", name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if (record := _whole_record(folder)) is None:
            with new_folder(folder) as partial:
                write_json(partial / "record.json", record := build(partial))
    return folder, record


def _whole_record(folder: Path) -> dict[str, Any] | None:
    try:
        record = read_json(folder / "record.json")
        sizes = record.get("files", {})
        return record if all((folder / name).stat().st_size == size for name, size in sizes.items()) else None
    except (InputError, OSError):
        return None


def _renderer_key(renderer: Renderer) -> list[Any]:
    tokenizer = renderer.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    return [
        rules,
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
        sorted(renderer.stop_ids),
        renderer.end_of_turn,
    ]


@contextmanager
def _noted(warnings: list[str]) -> Iterator[None]:
    def note(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            warnings.append(record.getMessage())
        return True

    log.addFilter(note)
    try:
        yield
    finally:
        log.removeFilter(note)
