"""`hybridlink report` puts a run's curves, results, comparisons and audits on one page, which names no local path."""

import argparse
import base64
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from eval.reports import charts, words
from eval.reports.audits import findings, intervention_rows, length_rows, read_audit
from eval.reports.comparison import compare_runs, comparison_rows
from eval.reports.pages import check_page, write_page
from eval.runner.folder import EPISODES, SUMMARY, Label, read_episodes
from hybridlink.errors import InputError, suggest
from hybridlink.training.run_folder import RunFolder
from hybridlink.utils.console import log
from hybridlink.utils.digests import measured_on
from hybridlink.utils.files import read_json
from hybridlink.utils.published import public_name
from hybridlink.utils.results import Record, read_results, result_rows, variant

_EPISODES = 3
_LABEL_CHARS = 20  # A figure's legend shows this much of a model's name.

Figure = tuple[str, charts.Draw]  # A figure has a title and a function that draws it.


def report(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Plot runs, finished or not. Runs, evaluations and audits in their sub-folders are included."""
    parser.add_argument("run", type=Path, nargs="+")
    parser.add_argument("--episodes", type=int, default=_EPISODES, help=f"episodes to show (default: {_EPISODES})")
    parser.add_argument("--out", type=Path, help="default: report.html in the first RUN")
    parser.add_argument("--overwrite", action="store_true", help="let --out replace a file that is no page of ours")
    parser.add_argument("--title", help="default: the runs' names")
    parser.add_argument(
        "--name",
        metavar="OLD=NEW",
        action="append",
        default=[],
        help="call a result this; OLD is a model, `MODEL (METHOD)`, a method, or a sub-folder",
    )
    parser.add_argument("--against", metavar="NAME", help="the result that the others are paired with (default: first)")
    parser.add_argument("--figures", type=Path, metavar="DIR", help="also save each figure there")
    parser.add_argument("--figure-format", choices=["svg", "png", "pdf"], default="svg", help="default: svg")
    args = parser.parse_args(argv)
    if faulty := [pair for pair in args.name if not all(pair.partition("="))]:
        parser.error(f"--name: expected OLD=NEW, got {faulty[0]!r}")
    check_page(out := args.out or args.run[0] / "report.html", args.overwrite)
    figures = write_report(args.run, out, args.title, args.name, args.against, args.episodes)
    if args.figures:
        args.figures.mkdir(parents=True, exist_ok=True)
        for file, (_, draw) in figures.items():
            (args.figures / f"{file}.{args.figure_format}").write_bytes(charts.render(draw, args.figure_format))
        log.info("Wrote %d figures to %s", len(figures), args.figures)


def write_report(
    roots: Sequence[Path],
    out: Path,
    title: str | None = None,
    renames: Sequence[str] = (),
    against: str | None = None,
    shown: int = _EPISODES,
) -> dict[str, Figure]:
    """Write the page, and return its figures by file name."""
    folders: dict[Path, str] = {}  # Each folder has a name that tells it from the others, and that is no path.
    for root in roots:
        inside = [root, *sorted(root.glob("*/"))]
        if not any((folder / name).exists() for folder in inside for name in ("metrics.jsonl", SUMMARY, "audit.json")):
            raise InputError(f"{root}: no metrics.jsonl, summary.json or audit.json there, or in a folder of it")
        prefix = f"{root.resolve().name}/" * (len(roots) > 1)
        folders |= {root: root.resolve().name} | {folder: prefix + folder.name for folder in inside[1:]}
    runs = {folder: rows for folder in folders if (rows := RunFolder(folder).read("metrics.jsonl"))}
    summaries = {folder: read_json(folder / SUMMARY) for folder in folders if (folder / SUMMARY).exists()}
    results: list[Record] = [
        result
        | {"folder": folder, "folder_name": folders[folder], "density": summary.get("settings", {}).get("density")}
        for folder, summary in summaries.items()
        for result in read_results(folder / SUMMARY)
    ]
    audits: list[Record] = [
        read_audit(path) | {"folder": own} for own in folders if (path := own / "audit.json").exists()
    ]
    names = _Names(renames, [*results, *audits])
    _name_results(results, names)
    for audit in audits:
        name = names.get(f"{audit['model']} (hybrid)", audit["model"], folders[audit["folder"]])
        density = audit.get("settings", {}).get("density")
        parts = [name or names.public[audit["model"]], density and f"density {density}", audit["task"]]
        audit["title"] = ", ".join(filter(None, parts))
    stale = [record for record in (*results, *audits) if _is_stale(record)]
    results, audits = ([record for record in records if record not in stale] for records in (results, audits))
    changed = dict.fromkeys(names.public[record["model"]] for record in stale)
    notes = [
        f"Results of {name} are left out, since that checkpoint has changed. Evaluate it again." for name in changed
    ]
    for note in notes:
        log.warning("%s", note)

    labels = {own: "" if [own] == [*roots] else f" ({names.get(folders[own]) or folders[own]})" for own in runs}
    names.require_all_used()
    paths = dict.fromkeys(result["folder"] / EPISODES for result in results)
    stored = {path.parent: read_episodes(path) for path in paths if path.exists()}
    for result in results:
        result["episodes"] = stored.get(result["folder"], {}).get(Label.of(result), {})
    comparisons = _comparisons(results, against)
    result_figures = [*_result_figures(results, comparisons, audits)]
    figures = result_figures + _training_figures(runs, labels)
    by_file = dict(zip(_file_names([name for name, _ in figures]), figures, strict=True))
    tables = [("Evaluation", result_rows([own | {"model": own["name"]} for own in results]))] if results else []
    for (task, first), pairs in _by_reference(comparisons).items():  # The heading has the columns that never differ.
        table = [[run, *cells] for _, run, _, *cells in comparison_rows(pairs)]
        tables.append((f"Paired comparison with {first} ({task})", table))
    current = (own for folder, own in summaries.items() if all(record["folder"] != folder for record in stale))
    verdicts = [(own["verdict"]["lines"], own["verdict"]["table"]) for own in current if "verdict" in own]
    summary = [
        *notes,
        *(() if verdicts else words.about_results(results, comparisons)),
        *map(words.about_audit, audits),
    ]
    summary += [line for folder, rows in runs.items() for line in words.about_training(rows, labels[folder])]
    write_page(
        out,
        "report.html",
        title=title or ", ".join(folders[root] for root in roots),
        verdicts=verdicts,
        words=summary,
        episodes=_examples(results, labels, shown),
        result_charts=len(result_figures),
        charts=[  # An SVG that is shown as an image can run no script.
            (name, file, base64.b64encode(charts.render(draw, "svg")).decode())
            for file, (name, draw) in by_file.items()
        ],
        tables=tables,
        audits=[(audit["title"], findings(audit), [intervention_rows(audit), length_rows(audit)]) for audit in audits],
    )
    log.info("Wrote %s", out)
    return by_file


class _Names:
    """These are the user's `OLD=NEW` pairs, in which either side may hold a `=`, and the models' public names."""

    def __init__(self, pairs: Sequence[str], records: Sequence[Record]) -> None:
        self._pairs, self._known = pairs, dict[str, None]()
        self.public: dict[str, str] = {}
        seen: Counter[str] = Counter()
        for model, shown in {
            record["model"]: record.get("served_model", record["model"]) for record in records
        }.items():
            seen[name := public_name(shown)] += 1
            self.public[model] = name if seen[name] == 1 else f"{name} #{seen[name]}"

    def get(self, *keys: str) -> str | None:
        self._known |= dict.fromkeys(keys)
        return next((pair[len(key) + 1 :] for key in keys for pair in self._pairs if pair.startswith(f"{key}=")), None)

    def require_all_used(self) -> None:
        for pair in self._pairs:
            if not any(pair.startswith(f"{key}=") for key in self._known):
                old = pair.partition("=")[0]
                raise InputError(f"--name: nothing is called {old!r}; {suggest(old, self._known)}")


def _is_stale(record: Record) -> bool:
    """A result or an audit is stale if its checkpoint has changed since. One that is gone cannot be checked."""
    named = record["folder"] / record["checkpoint"] if "checkpoint" in record else Path(record["model"])
    folder = next((own for own in (named, named / "final") if (own / "config.json").is_file()), None)
    return bool(folder and "fingerprint" in record and not measured_on(record, folder))


def _name_results(results: list[Record], names: _Names) -> None:
    """Give each result a `name` for tables, a shorter `label` for figures, and the `keys` that --against takes."""
    alike = Counter((Label.of(result), result["density"]) for result in results)
    in_folder = Counter((result["folder"], result["task"]) for result in results)
    models: dict[str, set[str]] = {}  # A label names its model only if another model ran the same method.
    for result in results:
        models.setdefault(variant(result), set()).add(result["model"])
    for result in results:
        model, method, folder_name = result["model"], variant(result), result["folder_name"]
        notes = [f"density {result['density']}"] if result["density"] else []
        if alike[Label.of(result), result["density"]] > 1:
            notes.append(folder_name)
        keys = [f"{model} ({method})", f"{model} ({result['method']})", model, method, result["method"]]
        given, whole, public = names.get(*keys), names.get(folder_name), names.public[model]
        result["keys"] = {*keys, folder_name, given, whole, public}
        if whole and in_folder[result["folder"], result["task"]] == 1:
            given, notes = whole, []
        elif whole:
            notes = [whole]
        result["name"] = ", ".join([given or public, *notes])
        result["label"] = ", ".join(
            [given or (method if len(models[method]) == 1 else f"{method}, {public[-_LABEL_CHARS:]}"), *notes]
        )


def _comparisons(results: list[Record], against: str | None) -> list[Record]:
    """Pair the results whose folders still have their episodes. Those of different scorers are never paired."""
    if against and not any(against in result["keys"] for result in results):
        known = sorted({key for result in results for key in result["keys"] if key})
        raise InputError(f"--against: no result is called {against!r}; {suggest(against, known)}")
    ordered = sorted(results, key=lambda result: against not in result["keys"] if against else False)
    runs = [
        (Label.of(result)._replace(model=str(number)), result["episodes"])
        for number, result in enumerate(ordered)
        if result["episodes"]
    ]
    scorers = dict.fromkeys(ordered[int(label.model)].get("scorer") for label, _ in runs)
    groups = ([run for run in runs if ordered[int(run[0].model)].get("scorer") == scorer] for scorer in scorers)
    comparisons = [pair for group in groups for pair in compare_runs(group)]
    for run in (run for pair in comparisons for run in (pair, pair["against"])):
        result = ordered[int(run["model"])]
        run |= {"model": result["name"], "label": result["label"]}
    return comparisons


def _by_reference(comparisons: list[Record]) -> dict[tuple[str, str], list[Record]]:
    """Group the comparisons by their task, and by the label of the result that they are paired with."""
    groups: dict[tuple[str, str], list[Record]] = {}
    for pair in comparisons:
        groups.setdefault((pair["task"], pair["against"]["label"]), []).append(pair)
    return groups


def _examples(results: list[Record], runs: dict[Path, str], count: int) -> list[tuple[str, str]]:
    """Show episodes of the last result, or else of the latest step of the last RL run."""
    for result in reversed(results):
        if episodes := result["episodes"]:
            return words.examples([episodes[key] for key in sorted(episodes)], "score", result["label"], count)
    for folder, label in reversed(runs.items()):
        if samples := RunFolder(folder).read("samples.jsonl"):
            latest = [record for record in samples if record["step"] == samples[-1]["step"]]
            return words.examples(latest, "reward", f"step {latest[0]['step']}{label}", count)
    return []


def _training_figures(runs: dict[Path, list[Record]], labels: dict[Path, str]) -> list[Figure]:
    """Several runs' figures of one kind follow each other, so that they stand side by side."""
    curves = [(name, labels[folder], draw) for folder, rows in runs.items() for name, draw in charts.curves(rows)]
    return [(name + label, draw) for title in charts.TITLES for name, label, draw in curves if name == title]


def _result_figures(results: list[Record], comparisons: list[Record], audits: list[Record]) -> Iterator[Figure]:
    for task in dict.fromkeys(result["task"] for result in results):
        own = [row for row in results if row["task"] == task]
        yield f"Accuracy against forward passes ({task})", charts.trade_off(own)
    for (task, first), pairs in _by_reference(comparisons).items():
        named = [(pair["label"], pair) for pair in pairs]
        yield f"Change from {first} ({task})", charts.changes(named, "points of accuracy")
    for audit in audits:
        replaced = [item for item in audit["results"].items() if item[0] != "intact"]
        yield f"Audit ({audit['title']})", charts.changes(replaced, "points of accuracy, against intact")
        if length_rows(audit):
            yield f"Accuracy by chain length ({audit['title']})", charts.by_chain_length(audit)


def _file_names(titles: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    files = []
    for title in titles:
        seen[stem := "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:100]] += 1
        files.append(stem if seen[stem] == 1 else f"{stem}_{seen[stem]}")
    return files
