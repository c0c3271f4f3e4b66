"""`hybridlink report`: a run's curves, results, comparisons and audits on one page."""

import argparse
import base64
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from eval.reports import charts
from eval.reports.audits import findings, intervention_rows, length_rows, read_audit
from eval.reports.comparison import compare_runs, comparison_rows
from eval.reports.pages import write_page
from eval.runner.folder import EPISODES, SUMMARY, Label, read_episodes
from hybridlink.errors import InputError, suggest
from hybridlink.training.run_folder import RunFolder
from hybridlink.utils.console import log
from hybridlink.utils.files import read_json
from hybridlink.utils.results import Record, read_results, result_rows

_LABEL_CHARS = 20  # of a model's path, in a figure


def report(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Plot a run, finished or not. Runs, evaluations and audits in its sub-folders are included."""
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, help="default: RUN/report.html")
    parser.add_argument("--title", help="default: RUN")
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
    names = _Names(args.name)
    folders = [args.run, *sorted(args.run.glob("*/"))]
    runs = {folder: rows for folder in folders if (rows := RunFolder(folder).read("metrics.jsonl"))}
    results = _results(folders, names)
    audits = [_audit(folder, names) for folder in folders if (folder / "audit.json").exists()]
    if not (runs or results or audits):
        raise InputError(f"{args.run}: no metrics.jsonl, summary.json or audit.json there, or in a folder of it")
    figures: list[tuple[str, charts.Draw]] = []
    for folder, rows in sorted(runs.items(), key=lambda item: "stage" not in item[1][0]):
        label = "" if folder == args.run else f" ({names.get(folder.name) or folder.name})"
        figures += [(name + label, draw) for name, draw in charts.curves(rows)]
    names.require_all_used()
    comparisons = _comparisons(results, args.against)
    figures += _result_figures(results, comparisons, audits)

    files = _file_names([name for name, _ in figures])
    if args.figures:
        args.figures.mkdir(parents=True, exist_ok=True)
        for file, (_, draw) in zip(files, figures, strict=True):
            (args.figures / f"{file}.{args.figure_format}").write_bytes(charts.render(draw, args.figure_format))
        log.info("Wrote %d figures to %s", len(figures), args.figures)
    tables = [("Evaluation", result_rows([one | {"model": one["name"]} for one in results]))] if results else []
    tables += [("Paired comparison", comparison_rows(comparisons))] if comparisons else []
    write_page(
        out := args.out or args.run / "report.html",
        "report.html",
        title=args.title or str(args.run),
        charts=[  # as an image, an SVG can run nothing
            (name, file, base64.b64encode(charts.render(draw, "svg")).decode())
            for file, (name, draw) in zip(files, figures, strict=True)
        ],
        tables=tables,
        audits=[(one["title"], findings(one), [intervention_rows(one), length_rows(one)]) for one in audits],
    )
    log.info("Wrote %s", out)


class _Names:
    """The user's `OLD=NEW` pairs, in which either side may hold a `=`. One that fits nothing is refused."""

    def __init__(self, pairs: list[str]) -> None:
        self._pairs, self._known = pairs, dict[str, None]()

    def get(self, *keys: str) -> str | None:
        self._known |= dict.fromkeys(keys)
        return next((pair[len(key) + 1 :] for key in keys for pair in self._pairs if pair.startswith(f"{key}=")), None)

    def require_all_used(self) -> None:
        for pair in self._pairs:
            if not any(pair.startswith(f"{key}=") for key in self._known):
                old = pair.partition("=")[0]
                raise InputError(f"--name: nothing is called {old!r}; {suggest(old, self._known)}")


def _results(folders: list[Path], names: _Names) -> list[Record]:
    """Each with its `folder`, its `density`, a `name` for tables and a shorter `label` for figures."""
    results: list[Record] = []
    for folder in (folder for folder in folders if (folder / SUMMARY).exists()):
        rows = read_results(folder / SUMMARY)
        density = read_json(folder / SUMMARY).get("settings", {}).get("density")
        results += [row | {"folder": folder, "density": density} for row in rows]
    alike = Counter((Label.of(one), one["density"]) for one in results)
    for one in results:
        model, method, folder_name = one["model"], one["method"], one["folder"].name
        notes = [f"density {one['density']}"] if one["density"] else []
        if alike[Label.of(one), one["density"]] > 1:
            notes.append(folder_name)
        given, whole = names.get(f"{model} ({method})", model, method), names.get(folder_name)
        one["keys"] = {model, f"{model} ({method})", method, folder_name, given, whole}
        if whole and sum((other["folder"], other["task"]) == (one["folder"], one["task"]) for other in results) == 1:
            given, notes = whole, []
        elif whole:
            notes = [whole]
        one["name"] = ", ".join([given or model, *notes])
        one["label"] = ", ".join([given or f"{method}, {model[-_LABEL_CHARS:]}", *notes])
    return results


def _audit(folder: Path, names: _Names) -> Record:
    audit = read_audit(folder / "audit.json")
    density = audit.get("settings", {}).get("density")
    name = names.get(f"{audit['model']} (hybrid)", audit["model"], folder.name) or audit["model"]
    return audit | {"title": f"{name}{f', density {density}' if density else ''}, {audit['task']}"}


def _comparisons(results: list[Record], against: str | None) -> list[Record]:
    """Over the folders that still have their episodes."""
    if against and not any(against in one["keys"] for one in results):
        known = sorted({key for one in results for key in one["keys"] if key})
        raise InputError(f"--against: no result is called {against!r}; {suggest(against, known)}")
    paths = dict.fromkeys(one["folder"] / EPISODES for one in results)
    episodes = {path.parent: read_episodes(path) for path in paths if path.exists()}
    ordered = sorted(results, key=lambda one: against not in one["keys"] if against else False)
    runs = [
        (Label(str(number), one["task"], one["method"]), own)
        for number, one in enumerate(ordered)
        if (own := episodes.get(one["folder"], {}).get(Label.of(one)))
    ]
    scorers = dict.fromkeys(ordered[int(label.model)].get("scorer") for label, _ in runs)  # others do not compare
    groups = ([run for run in runs if ordered[int(run[0].model)].get("scorer") == scorer] for scorer in scorers)
    comparisons = [one for group in groups for one in compare_runs(group)]
    for run in (run for one in comparisons for run in (one, one["against"])):
        result = ordered[int(run["model"])]
        run |= {"model": result["name"], "label": result["label"]}
    return comparisons


def _result_figures(
    results: list[Record], comparisons: list[Record], audits: list[Record]
) -> Iterator[tuple[str, charts.Draw]]:
    for task in dict.fromkeys(result["task"] for result in results):
        own = [row for row in results if row["task"] == task]
        yield f"Accuracy against forward passes ({task})", charts.trade_off(own)
    for task, against in dict.fromkeys((one["task"], one["against"]["label"]) for one in comparisons):
        pairs = [
            (one["label"], one) for one in comparisons if (one["task"], one["against"]["label"]) == (task, against)
        ]
        yield f"Change from {against} ({task})", charts.changes(pairs, "points of accuracy")
    for audit in audits:
        replaced = [pair for pair in audit["results"].items() if pair[0] != "intact"]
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
