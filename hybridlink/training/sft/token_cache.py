"""Training data, tokenised once and in parallel into Arrow files that every rank memory-maps."""

import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import os
import random
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, Features, List, Value
from filelock import FileLock

import hybridlink
from hybridlink.data.chunks import condense
from hybridlink.data.io import hub
from hybridlink.data.sources import GENERATED, Source
from hybridlink.data.toolbox import tool_schemas
from hybridlink.data.trajectories import Trajectory, gold_episode, load_trajectory
from hybridlink.episode import Episode, Observation, Prompt, Segment, Text, Thought
from hybridlink.errors import InputError
from hybridlink.markup import FormatName
from hybridlink.model.hybrid import AgentConfig
from hybridlink.model.renderer import Renderer
from hybridlink.training.sft.config import SFTConfig
from hybridlink.utils.console import log
from hybridlink.utils.files import new_folder, read_json, write_json
from tools.base import PLAIN_TOOLS

_ROWS_PER_PROCESS = 2000  # fewer do not pay for starting one
_MOST_PROCESSES = 32
_KINDS = (Prompt, Text, Thought, Observation)
_NUMBERS = List(Value("int32"))
_FEATURES = Features(
    {
        "kinds": _NUMBERS,  # of the segments
        "ids": List(_NUMBERS),
        "chunks": List(_NUMBERS),
        "length": Value("int32"),
        "latent_tokens": Value("int32"),
        "span_steps": _NUMBERS,  # with a step for each chunk
    }
)


@dataclass
class Example(Episode):
    """A gold episode from the cache. Its segments have ids and no text."""

    key: object = None  # the same whenever this row is read


@dataclass(frozen=True, eq=False)
class Examples(Sequence[Example]):
    """The rows of one source that can be trained on. A row is read from disk when it is asked for."""

    table: Dataset
    rows: list[int]
    condensed: bool = False  # a span takes a step for each chunk, not for each token

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        row = self.table[self.rows[index]]
        segments = [self._segment(*parts) for parts in zip(row["kinds"], row["ids"], row["chunks"], strict=True)]
        return Example(segments, "eos", key=(id(self), index))

    def _segment(self, kind: int, ids: list[int], chunks: list[int]) -> Segment:
        if _KINDS[kind] is Thought:
            return Thought(ids=ids, chunks=chunks if self.condensed else [])
        return Observation(ids, "", "") if _KINDS[kind] is Observation else _KINDS[kind](ids, "")  # type: ignore

    def column(self, name: str) -> list[Any]:
        values = self.table.data.column(name).to_pylist()
        return [values[row] for row in self.rows]

    @functools.cached_property
    def latent_steps(self) -> list[int]:
        return [*map(sum, self.column("span_steps"))] if self.condensed else self.column("latent_tokens")

    @functools.cached_property
    def lengths(self) -> list[int]:
        columns = zip(self.column("length"), self.column("latent_tokens"), self.latent_steps, strict=True)
        return [length - tokens + steps for length, tokens, steps in columns]

    def dense(self) -> "Examples":
        return dataclasses.replace(self, condensed=True)


@dataclass(frozen=True)
class Survey:
    """What decides how the trained model is run."""

    tools: set[str]
    system_prompts: Counter[str | None]
    formats: set[FormatName]

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory]) -> "Survey":
        """In the chat format a run brings its own tools, so only the built-in ones count."""
        tools = {step.call.tool for row in trajectories for step in row.rounds() if step.call}
        built_in = tool_schemas(PLAIN_TOOLS)
        tools |= {one["function"]["name"] for row in trajectories for one in row.schemas if one in built_in}
        return cls(tools, Counter(row.system for row in trajectories), {row.format_name for row in trajectories})


class CachedSource:
    """A source, which is parsed only if the cache lacks what is asked for."""

    def __init__(self, source: Source, config: SFTConfig) -> None:
        self._source, self._config = source, config
        self._warnings: list[str] = []
        self._key = [_code_digest(), source.model_dump(mode="json", exclude={"weight", "scorer"}), self._digest()]

    def survey(self) -> Survey:
        def build(folder: Path) -> dict[str, Any]:
            survey = Survey.of(self._trajectories)
            found = {
                "tools": [*survey.tools],
                "prompts": [*survey.system_prompts.items()],
                "formats": [*survey.formats],
            }
            return found | {"warnings": self._warnings}

        _, record = _cached(["survey", self._key], build)
        for warning in record["warnings"]:
            if warning not in self._warnings:  # a restart reports the dropped rows too
                log.warning("%s", warning)
        return Survey({*record["tools"]}, Counter(dict(record["prompts"])), {*record["formats"]})

    def examples(self, renderer: Renderer, agent_config: AgentConfig, context: int) -> Examples:
        """Rows that cannot be trained on are dropped and counted."""
        config = self._config
        settings = [agent_config.system_prompt, config.system_prompt, config.text_only, agent_config.tokens_per_thought]
        key = [
            "tokens",
            self._key,
            _renderer_key(renderer),
            [*settings, agent_config.densities],
            config.text_share and [config.text_share, config.seed],
        ]
        folder, record = _cached(key, functools.partial(self._tokenise, renderer, agent_config))
        parts = [Dataset.from_file(str(path)) for path in sorted(folder.glob("*.arrow"))]
        table = datasets.concatenate_datasets(parts) if parts else Dataset.from_dict({"length": []})
        limit = min(context, config.max_length)
        rows = [row for row, length in enumerate(table.data.column("length").to_pylist()) if length <= limit]
        report = f"{self._source.path}: {len(rows)} of {record['rows']} rows kept; "
        report += f"{len(table) - len(rows)} are over {limit} tokens (max_length), "
        report += f"{record['rows'] - len(table)} have an empty latent span"
        if not rows:
            raise InputError(report)
        log.info("%s", report)
        return Examples(table, rows)

    def _tokenise(self, renderer: Renderer, agent_config: AgentConfig, folder: Path) -> dict[str, Any]:
        config = self._config
        whole = [trajectory for trajectory in self._trajectories if not trajectory.has_empty_span]
        as_text = set(random.Random(config.seed).sample(range(len(whole)), int(config.text_share * len(whole))))
        rows = {
            # As JSON with escapes, since Arrow takes no lone surrogate.
            "trajectory": [json.dumps(row.model_dump()) for row in whole],
            "text_only": [config.text_only or index in as_text for index in range(len(whole))],
        }
        processes = min(len(whole) // _ROWS_PER_PROCESS, _cores(), _MOST_PROCESSES)
        if whole:
            # From a file, which the processes map. Each would be sent a copy of a table in memory.
            Dataset.from_dict(rows).save_to_disk(folder / "rows")
            Dataset.load_from_disk(folder / "rows").map(
                functools.partial(_tokenised, renderer, agent_config, config.system_prompt is None),
                batched=True,
                batch_size=250,
                remove_columns=[*rows],
                features=_FEATURES,
                cache_file_name=str(folder / "tokens.arrow"),
                new_fingerprint="tokens",  # the folder's name is the fingerprint
                num_proc=processes if processes > 1 else None,
                desc=f"Tokenising {self._source.path}",
            )
            shutil.rmtree(folder / "rows", ignore_errors=True)  # NFS keeps a file that is still mapped
        return {
            "rows": len(self._trajectories),
            "files": {path.name: path.stat().st_size for path in folder.glob("*.arrow")},
        }

    @functools.cached_property
    def _trajectories(self) -> list[Trajectory]:
        with _noted(self._warnings):
            return self._source.trajectories(self._config.python)

    def _digest(self) -> str:
        source, digest = self._source, hashlib.sha256()
        if source.path == GENERATED:
            return self._config.python.model_dump_json()
        if hub.is_data_set(source.path):
            rows: Iterator[Any] = itertools.islice(
                hub.data_set_rows(source.path, source.config, source.split), source.limit
            )
        elif (path := hub.local_file(source.path)).is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        else:  # a pipe can be read only once
            rows = iter(self._trajectories)
        for row in rows:
            digest.update(ascii(row).encode())
        return digest.hexdigest()


def _tokenised(renderer: Renderer, agent_config: AgentConfig, own_prompts: bool, batch: Any) -> dict[str, list[Any]]:
    episodes = []
    for text, text_only in zip(batch["trajectory"], batch["text_only"], strict=True):
        row = load_trajectory(json.loads(text))
        system = agent_config.with_density((own_prompts and row.system) or agent_config.system_prompt, None)
        episodes.append(gold_episode(row, renderer, system, text_only))
    dense = condense(episodes, renderer, agent_config.tokens_per_thought)
    return {
        "kinds": [[_KINDS.index(type(part)) for part in one.segments] for one in dense],
        "ids": [[part.ids for part in one.segments] for one in dense],
        "chunks": [[part.chunks if isinstance(part, Thought) else [] for part in one.segments] for one in dense],
        "length": [one.length for one in episodes],
        "latent_tokens": [one.latent_steps for one in episodes],
        "span_steps": [[thought.steps for thought in one.of_type(Thought)] for one in dense],
    }


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cached(key: Any, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """The folder of `key` and the record that `build` returned on filling it. A damaged one is built again."""
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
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
        return (
            record
            if all((folder / name).stat().st_size == size for name, size in record.get("files", {}).items())
            else None
        )
    except (InputError, OSError):
        return None


def _renderer_key(renderer: Renderer) -> list[Any]:
    tokenizer = renderer.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else json.dumps(sorted(tokenizer.get_vocab().items()))
    digest = hashlib.sha256(rules.encode()).hexdigest()
    return [
        digest,
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
        sorted(renderer.stop_ids),
        renderer.end_of_turn,
    ]


@functools.cache
def _code_digest() -> str:
    """Of the code between a file and its ids, so that an upgrade or an edit never meets stale ones."""
    root = Path(hybridlink.__file__).parent
    own = [
        Path(__file__),
        root / "markup.py",
        *(root / f"model/{name}.py" for name in ("renderer", "hybrid", "formats", "call_syntax", "chat_template")),
        root / "utils/text.py",
    ]
    return hashlib.sha256(b"".join(map(Path.read_bytes, [*own, *sorted(root.glob("data/**/*.py"))]))).hexdigest()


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
