"""The loader reads typed settings from a YAML file and `--dotted.key value` flags."""

import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from hybridlink.config.retired import RETIRED, migrated
from hybridlink.errors import InputError, suggest
from hybridlink.utils.installation import RECIPES, or_shipped, shipped_recipes

M = TypeVar("M", bound=BaseModel)
_PASTING_FAULTS = {
    r"^\ufeff?```": "is a Markdown fence, which has to go",
    r"^ *\t": "is indented with a tab, and YAML takes spaces only",
    r"^[ -]*(?:\w+:)?\xa0": "has a no-break space in place of a plain one",
}


class Settings(BaseModel):
    """The docstring under a field is its description, in `--help` and in the config reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class _StrictLoader(yaml.SafeLoader):
    """This loader refuses a key that is given twice, and keeps `010`, `1:30` and dates as they were typed."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        if kind == "timestamp" or (kind in ("int", "float") and re.match(r"[-+]?0[\d_]|.*:", str(node.value))):
            return node.value
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def load_config(schema: type[M], path: Path | None, flags: Sequence[str] = ()) -> M:
    values = read_config(path) if path else {}
    for change in _parse_flags(schema, flags):
        values = merge(values, change, schema)
    return validate(schema, values, str(path or "options"))


def read_config(path: Path) -> dict[str, Any]:
    """Read a file of the user's, a shipped recipe, or the config that a run folder stores."""
    if path.name == "config.yaml" and path.with_name("run.json").exists():
        return migrated(read_yaml(path))
    if path.parts[:1] == (RECIPES.name,) and not or_shipped(path).exists():
        raise InputError(
            f"{path}: no such file, and no such recipe is shipped; {suggest(str(path), shipped_recipes())}"
        )
    return read_yaml(or_shipped(path))


def read_yaml(path: Path, including: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Read a file's values, and lay them over those of the file that it `extends`."""
    if path.resolve() in including:
        raise InputError(f"{path}: `extends` leads back to this file")
    try:
        values = yaml.load(path.read_bytes(), _StrictLoader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {_pasting_fault(error) or error.problem}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: nested too deeply, or a value does not fit its YAML type") from None
    except yaml.YAMLError:
        raise InputError(f"{path}: not text in UTF-8 or UTF-16; save it as UTF-8") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected `key: value` lines, with a plain space after the colon")
    if parent := values.pop("extends", None):
        return merge(read_yaml(or_shipped(Path(str(parent)), path.parent), (*including, path.resolve())), values)
    return values


def validate(schema: type[M], values: Any, where: str) -> M:
    try:
        return schema.model_validate(values)
    except ValidationError as errors:
        # A misspelt key also leaves the right one missing; the misspelling is the useful half.
        error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden" and key in RETIRED:
        advice = "a run that used it still opens, and its checkpoints can start a new run as --model"
        raise InputError(f"{where}: {key!r} no longer exists (see CHANGELOG.md); {advice}")
    if error["type"] == "extra_forbidden":
        hint = suggest(str(error["loc"][-1]), _schema_at(schema, error["loc"][:-1]).model_fields)
        raise InputError(f"{where}: unknown key {key!r}; {hint}")
    if error["type"] == "missing":
        raise InputError(f"{where}: {key!r} is missing")
    message = error["msg"].removeprefix("Value error, ")
    found = "" if isinstance(error["input"], dict | list) else f" (got {str(error['input'])[:60]!r})"
    raise InputError(f"{where}: {key + ': ' if key else ''}{message}{found}")


class Difference(NamedTuple):
    key: str
    stored: Any
    current: Any

    def __str__(self) -> str:
        return f"{self.key} ({self.stored}, now {self.current})"


def differences(stored: Any, current: Any, key: str = "") -> Iterator[Difference]:
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        stored, current = dict(enumerate(stored)), dict(enumerate(current))
    if isinstance(stored, dict) and isinstance(current, dict):
        for name in stored | current:
            yield from differences(stored.get(name), current.get(name), f"{key}.{name}")
    elif stored != current:
        yield Difference(key[1:], stored, current)


def nested_schema(field: FieldInfo) -> type[BaseModel] | None:
    """Return the class of the settings that a field holds, also if they are optional or in a list."""
    return next((kind for kind in _parts(field) if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def is_list(field: FieldInfo) -> bool:
    return any(typing.get_origin(kind) is tuple for kind in _parts(field))


def _pasting_fault(error: yaml.MarkedYAMLError) -> str | None:
    """Name the cause of a syntax error, if it is a usual one in text that was copied from a page."""
    text = getattr(error.problem_mark, "buffer", None) or ""
    for pattern, cause in _PASTING_FAULTS.items():
        if found := re.search(pattern, text, re.MULTILINE):
            return f"{error.problem}; line {text.count(chr(10), 0, found.start()) + 1} {cause}"
    return None


def _parts(field: FieldInfo) -> list[Any]:
    """List a field's type and validators, with all the types that they are made of."""
    parts = [field.annotation, *field.metadata]
    for part in parts:
        parts.extend(typing.get_args(part))
    return parts


def _schema_at(schema: type[BaseModel], location: Sequence[int | str]) -> type[BaseModel]:
    for part in location:
        if field := schema.model_fields.get(str(part)):
            schema = nested_schema(field) or schema
    return schema


def _parse_flags(schema: type[BaseModel], flags: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield each flag as a nested mapping. A list's flags add up, and together replace the file's list."""
    changes: list[tuple[tuple[str, ...], Any]] = []
    lists: dict[tuple[str, ...], list[Any]] = {}
    words = list(flags)
    while words:
        flag = words.pop(0)
        if not flag.startswith("--"):
            raise InputError(f"unexpected argument {flag!r}; options look like --key value")
        key, equals, text = flag[2:].partition("=")
        if not equals:
            text = words.pop(0) if words and not words[0].startswith("--") else "true"
        path, value = tuple(key.replace("-", "_").split(".")), _flag_value(text)
        field = _schema_at(schema, path[:-1]).model_fields.get(path[-1])
        if field and is_list(field) and value is not None and path[-1] != "command":  # A command line is one value.
            value = lists[path] = [*lists.get(path, ()), *_items(field, value)]
        changes.append((path, value))
    # A list or a source is set before its parts, whatever the order of the flags.
    changes.sort(key=lambda change: (len(change[0]), [*filter(str.isdigit, change[0])], change[0][-1] != "path"))
    for path, value in changes:
        for part in reversed(path):
            value = {part: value}
        yield value


def _items(field: FieldInfo, value: Any) -> list[Any]:
    """Return the items that one flag adds to a list. A list's validator may split names at their commas."""
    for part in _parts(field):
        if isinstance(part, BeforeValidator):
            value = part.func(value)  # type: ignore[call-arg]
    return value if isinstance(value, list) else [value]


def _flag_value(text: str) -> Any:
    """Lists, mappings and null are read as YAML. The rest stays text, which the schema converts."""
    if text == "null" or text[:1] in ("[", "{"):
        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            pass
    return text


def merge(base: Any, change: Any, schema: type[BaseModel] | None = None) -> Any:
    """Lay `change` over `base`. With their `schema`, a change also reaches into a section that is in shorthand."""
    if not isinstance(change, dict):
        return change
    if isinstance(base, list) and all(str(key).isdigit() for key in change):
        items = list(base)
        for key, value in change.items():
            if int(key) > len(items):
                raise InputError(f"an option names item {key} of a list that has {len(items)}; items count from 0")
            items[int(key) : int(key) + 1] = [merge(items[int(key)] if int(key) < len(items) else None, value, schema)]
        return items
    if schema and isinstance(base, str):  # In shorthand, a section is the value of its first key.
        base = {next(iter(schema.model_fields)): base}
    merged = dict(base) if isinstance(base, dict) else {}
    for key, value in change.items():
        field = schema.model_fields.get(key) if schema else None
        nested, old = field and nested_schema(field), merged.get(key)
        if field and nested and is_list(field) and isinstance(value, dict) and value:
            old = old if isinstance(old, list) else [] if old is None else [old]
            if not all(str(name).isdigit() for name in value):
                # Without an index, a key goes to every item, and a new path takes the place of several.
                old = [] if len(old) > 1 and next(iter(nested.model_fields)) in value else old
                value = dict.fromkeys(range(len(old) or 1), value)
        merged[key] = merge(old, value, nested or None)
    return merged
