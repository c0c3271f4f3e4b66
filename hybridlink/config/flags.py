"""Typed settings become command-line flags and their `--help`."""

import argparse
import json
import textwrap
from collections.abc import Collection, Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from hybridlink.config.loader import M, is_list, load_config, nested_schema
from hybridlink.errors import InputError
from hybridlink.utils.console import positive


def keys_of(schema: type[BaseModel], prefix: str = "", lists: bool = True) -> Iterator[tuple[str, FieldInfo]]:
    """Yield each dotted key, a section before its own keys. With `lists`, the keys of a list's items come under `N`."""
    for name, field in schema.model_fields.items():
        yield prefix + name, field
        if (nested := nested_schema(field)) and (lists or not is_list(field)):
            yield from keys_of(nested, f"{prefix}{name}.{'N.' * is_list(field)}", lists)


def shown_default(field: FieldInfo) -> str:
    """Return a default as it would be typed, or nothing if there is none or the description explains it."""
    if (
        field.is_required()
        or field.default_factory
        or isinstance(field.default, BaseModel)
        or field.default in (None, ())
    ):
        return ""
    return field.default if isinstance(field.default, str) else json.dumps(to_jsonable_python(field.default))


def parse_with(
    schema: type[M], parser: argparse.ArgumentParser, argv: list[str], hidden: Collection[str] = ()
) -> tuple[argparse.Namespace, M]:
    """Add a flag for every key of `schema`, such as `--top-p` and `--span.max-steps`, and parse.

    `hidden` names the keys and sections that the command cannot use, which get no flag.
    """
    known = {key: field for key, field in keys_of(schema, lists=False) if is_list(field) or not nested_schema(field)}
    keys = {key: field for key, field in known.items() if not {key, key.partition(".")[0]} & {*hidden}}
    own = (action for action in parser._actions if action.required or not action.option_strings)
    parser.usage = " ".join(["%(prog)s", *map(_usage, own), "[options]"])
    group = parser.add_argument_group("settings")
    for key, field in keys.items():
        switch = field.annotation is bool
        group.add_argument(
            f"--{key.replace('_', '-')}",
            dest=key,
            action="append",
            metavar="BOOL" if switch else "X",
            nargs="?" if switch else None,
            const="true" if switch else None,
            help=_help(field).replace("%", "%%"),
        )
    for name in (word[2:].partition("=")[0] for word in argv if word.startswith("--")):
        if "." in name and name.replace("-", "_") not in known:
            load_config(schema, None, [f"--{name}"])  # Its error names the nearest key.
    args = parser.parse_args(argv)
    return args, load_config(schema, None, [f"--{key}={value}" for key in keys for value in getattr(args, key) or ()])


def parse_training(schema: type[M], parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, M]:
    """Add the options that `sft` and `rl` share, and parse. Every other flag is a key of the config."""
    parser.add_argument("--config", type=Path, help="a YAML file, or a shipped recipe such as configs/sft/demo.yaml")
    parser.add_argument("--overwrite", action="store_true", help="discard the run that is in the output folder")
    parser.add_argument(
        "--dry-run", action="store_true", help="check config and data, and estimate memory, disk and hours"
    )
    parser.add_argument("--gpus", type=positive, help="with --dry-run: plan for so many GPUs, over all nodes")
    parser.add_argument("--card", help="with --dry-run: plan for this GPU, such as h100 (default: this machine's)")
    lines = ["keys of the config, each also an option, such as --model NAME or --data.0.path FILE:"]
    for key, field in keys_of(schema):
        lines += [f"  {key}", textwrap.indent(textwrap.fill(_help(field), 110), " " * 6)]
    parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, "\n".join(lines)
    args, flags = parser.parse_known_args(argv)
    if (args.gpus or args.card) and not args.dry_run:
        raise InputError("--gpus and --card only describe a machine to --dry-run; a real run takes the visible GPUs")
    return args, load_config(schema, args.config, flags)


def _help(field: FieldInfo) -> str:
    default = shown_default(field)
    return " ".join([*(field.description or "").split(), *([f"(default: {default})"] if default else [])])


def _usage(action: argparse.Action) -> str:
    word = " ".join([*action.option_strings[:1], action.dest.upper()])
    return f"[{word}]" if action.nargs in ("?", "*") else word
