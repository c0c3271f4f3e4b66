"""This module has `hybridlink.compress`, which the command calls too."""

import html
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eval.tasks.task import Selection
from hybridlink.config.loader import merge, validate
from hybridlink.data.staging import Code, Data, Reward, Staging
from hybridlink.utils.results import Record, markdown_table
from hybridlink_compress.options import CompressOptions
from hybridlink_compress.prompts import Prompts


@dataclass(frozen=True)
class CompressResult:
    """This is a finished `compress`. Wherever a model is asked for, it stands for `final`."""

    path: Path
    final: Path  # This checkpoint merges its thoughts, and drafts its text.
    verified: Path  # This checkpoint drafts for the unchanged backbone.
    deploy: str  # The verdict chose this method.
    confidence: float | None  # `final` stores this confidence.
    verdict: Record = field(repr=False)  # summary.json has the same `verdict` and `results`.
    results: list[Record] = field(repr=False)

    def __fspath__(self) -> str:
        return os.fspath(self.final)

    def __str__(self) -> str:
        first, *rest = self.verdict["lines"]
        return "\n\n".join([first, markdown_table(self.verdict["table"]), "\n".join(rest)])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(str(self))}</pre>'


def compress(
    model: str | os.PathLike[str],
    data: Data | None = None,
    out: str | os.PathLike[str] = "runs/compress",
    *,
    task: str | None = None,
    test: Data | None = None,
    test_data: str | os.PathLike[str] | None = None,
    instruction: str | None = None,
    environment: Code | Mapping[str, Code] | None = None,
    tools: Iterable[Code] | None = None,
    reward_functions: Reward | Iterable[Reward] = (),
    columns: dict[str, str] | None = None,
    config: str | None = None,
    split: str | None = None,
    sft: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> CompressResult:
    """Teach a chat model to answer the prompts in `data` in fewer forward passes, and say what to deploy.

    Every flag of the command is a keyword argument, and `sft` takes keys of `train_sft`. The same call resumes.
    """
    staging = Staging(Path(out))
    options = merge(options, staging.tools(tools) | staging.environment(environment))
    options["reward_functions"] = staging.rewards(reward_functions)
    checked = validate(CompressOptions, options, "compress")
    source, separate = (
        None if rows is None else staging.data(rows, key) for key, rows in (("data", data), ("test", test))
    )
    part = Selection(config, split, columns)
    prompts = Prompts(source, task, part, instruction, separate, os.fspath(test_data) if test_data else None)
    return run(os.fspath(model), prompts, Path(out), checked, dict(sft or {}), overwrite)


def run(
    model: str, prompts: Prompts, out: Path, options: CompressOptions, sft: dict[str, Any], overwrite: bool
) -> CompressResult:
    from hybridlink_compress.pipeline import Compression  # It loads torch, which faulty options need not await.

    results, verdict = Compression(model, prompts, out, options, sft, overwrite).run()
    drafter = next(Path(result["model"]) for result in results if result["method"] == "verified")
    return CompressResult(out, out / "final", drafter, verdict["deploy"], verdict["confidence"], verdict, results)
