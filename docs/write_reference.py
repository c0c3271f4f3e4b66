"""`make reference` writes reference.md from the settings' types, defaults and docstrings."""

import typing
from collections.abc import Collection, Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from eval.runner.options import EvalOptions
from hybridlink.config.flags import keys_of, shown_default
from hybridlink.training.config import TrainingConfig
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.sft.config import SFTConfig
from hybridlink_compress.options import CompressOptions
from rollout.options import BackendOptions, Generation
from rollout.server.options import ServeOptions
from tools.settings import ToolSettings

PAGE = Path(__file__).with_name("reference.md")
_HEAD = """# Config reference

Every setting, as `--help` gives it. `make reference` writes this page from the code. A key is also a flag:
`span.max_steps` is `--span.max-steps`. `N` stands for an item of a list, counted from 0.
[Runs and configs](runs.md) has the rules of the files.
"""
# A heading, its settings, and the settings that have their own sections.
SECTIONS: list[tuple[str, type[BaseModel], list[type[BaseModel]]]] = [
    ("`sft` and `rl`", TrainingConfig, [ToolSettings]),
    ("`sft`", SFTConfig, [TrainingConfig]),
    ("`rl`", RLConfig, [TrainingConfig]),
    ("Generation: `ask`, `chat`, `eval`, `serve`, `inspect` and `audit`", Generation, [ToolSettings]),
    ("Back ends: `eval` and `serve`", BackendOptions, []),
    ("`eval`", EvalOptions, [Generation, BackendOptions]),
    ("`serve`", ServeOptions, [Generation, BackendOptions]),
    ("`compress`", CompressOptions, [Generation, BackendOptions, EvalOptions]),
    ("Tools: all of those commands", ToolSettings, []),
]


def page() -> str:
    lines = [_HEAD]
    for heading, schema, others in SECTIONS:
        elsewhere = {row for other in others for row in _rows(other)}
        lines += [f"## {heading}", "", "| Key | Default | Meaning |", "|---|---|---|", *_rows(schema, elsewhere), ""]
    return "\n".join(lines)


def _rows(schema: type[BaseModel], left_out: Collection[str] = ()) -> Iterator[str]:
    for key, field in keys_of(schema):
        default = "required" if field.is_required() else (shown := shown_default(field)) and f"`{shown}`"
        row = f"| `{key}` | {default} | {_meaning(field)} |"
        if row not in left_out:
            yield row


def _meaning(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split()).replace("|", "\\|")
    choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
    if any(f"`{choice}`" not in text for choice in choices):
        text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
