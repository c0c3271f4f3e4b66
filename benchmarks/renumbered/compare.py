"""Train each way to think at one cost, and evaluate all on new numbers, new wording and GSM8K's test set."""

import argparse
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.renumbered.data import write_data
from hybridlink.cli import main
from hybridlink.config.loader import load_config
from hybridlink.errors import InputError
from hybridlink.model.devices import training_dtype
from hybridlink.training.sft.config import SFTConfig, Stage
from hybridlink.training.sft.examples import plan_updates, prepare
from hybridlink.training.sft.stages import stage_loss
from hybridlink.training.throughput import FlopCounter
from hybridlink.utils.console import log, positive
from hybridlink.utils.files import read_json, write_json, write_text
from hybridlink.utils.results import Record, markdown_table, read_results
from train_sft import train

# By name: the recipe, and the form of its data.
WAYS = {
    "text": ("text", "equations"),
    "terse": ("text", "results"),
    "none": ("text", "none"),
    "pause": ("pause", "equations"),
    "hybrid": ("hybrid", "equations"),
}
BASELINES = ("text", "terse", "none")
MAIN = "new-numbers"  # the test that is audited
_NEEDED_GAIN = 0.2
_POSITIONS = FlopCounter(per_token=1, per_pair=0, per_logit_row=0)
_SAMPLED_UPDATES = 50


@dataclass(frozen=True)
class Size:
    positions: int  # that each way sends through the backbone, forward and back
    batch_size: int
    data: str  # options of `benchmarks.renumbered data`
    recipes: str = ""  # what their names begin with, after `renumbered-`
    dense_recipes: str = ""  # the same for the thoughts and their control, with --densities
    other_samples: int | None = None  # of the tests beside the main one
    audit: str = ""  # options of `hybridlink audit`


SIZES = {
    "gpu": Size(200_000_000, 128, "--count 400000"),
    "cpu": Size(
        300_000,
        16,
        "--count 10000 --templates 24 --max-number 20 --max-steps 4 --max-words 30",
        recipes="cpu-",
        dense_recipes="cpu-dense-",
        other_samples=300,
        audit="--swap-only",
    ),
}


def compare(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """The whole comparison. The same command resumes. Other options, such as --model, go to every SFT run."""
    parser.add_argument("data", type=Path, help="a folder with gsm8k/train.jsonl.gz and gsm8k/test.jsonl.gz")
    parser.add_argument("--size", choices=list(SIZES), required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--positions", type=positive, help="the training cost of each way, in place of the size's")
    parser.add_argument("--max-samples", type=positive, help="of each test (default: the size's)")
    parser.add_argument("--densities", help="of the thoughts and their control, such as 2,4 (default: the recipe's)")
    parser.add_argument("--baselines-only", action="store_true", help="stop once text is set against no thought")
    args, flags = parser.parse_known_args(argv)
    size, out, gsm8k = SIZES[args.size], args.out, args.data / "gsm8k"

    def recipe(way: str) -> SFTConfig:
        name, form = WAYS[way]
        own = [f"--data={out / 'data' / form}.jsonl", f"--output={out / way}"]
        own += [f"--batch-size={size.batch_size}", f"--micro-batch-size={size.batch_size}"]
        dense = args.densities and way not in BASELINES
        own += [f"--densities={args.densities}"] if dense else []
        file = f"configs/sft/renumbered-{size.dense_recipes if dense else size.recipes}{name}.yaml"
        return load_config(SFTConfig, Path(file), [*own, *flags])

    recipes = {way: recipe(way) for way in WAYS}  # a bad option is refused before hours of training
    if not (out / "data").exists():
        files = [str(gsm8k / "train.jsonl.gz"), f"--exclude={gsm8k / 'test.jsonl.gz'}", f"--out={out / 'data'}"]
        write_data(type(parser)(), [*files, *size.data.split()])
    dtype = str(training_dtype(recipes["text"].cpu_bf16)).removeprefix("torch.")
    shared = ["--budget=120", "--engine.max-batch=256", f"--dtype={dtype}"]
    tests = {name: ["--task=math", f"--data={out / 'data' / name}.jsonl", *shared] for name in (MAIN, "new-wording")}
    tests["gsm8k"] = ["--task=gsm8k", f"--data={gsm8k / 'test.jsonl.gz'}", *shared]
    for test, options in tests.items():
        if samples := args.max_samples or (size.other_samples if test != MAIN else None):
            options.append(f"--max-samples={samples}")
    costs = {}

    def trained(way: str) -> SFTConfig:
        train(config := at_cost(recipes[way], args.positions or size.positions))
        costs[way] = round(sum(positions(config)))
        return config

    def evaluate(ways: Iterable[str], test: str, folder: str, *more: str) -> None:
        _run("eval", *(f"--model={out / way}" for way in ways), *tests[test], *more, f"--out={out / test / folder}")

    for way in BASELINES:
        trained(way)
    evaluate(BASELINES, MAIN, "baselines")
    text, _, none = read_results(out / MAIN / "baselines" / "summary.json")
    gain = text["accuracy"] - none["accuracy"]
    print(f"Text against no thought: {100 * gain:+.1f} points.")
    if gain < _NEEDED_GAIN:
        log.warning("That is under %.0f, so thought matters too little here; raise --positions.", 100 * _NEEDED_GAIN)
    if args.baselines_only:
        return

    trained("pause")
    densities = trained("hybrid").densities
    write_json(out / "costs.json", costs)
    for test, options in tests.items():
        evaluate(BASELINES, test, "baselines")
        for density in densities or (1,):
            chosen = [f"--density={density}"] if densities else []
            evaluate(("hybrid", "pause"), test, f"density-{density}", *chosen)
            if test == MAIN and not ((folder := out / test / f"density-{density}") / "audit.json").exists():
                models = [f"--model={out / 'hybrid'}", f"--control={out / 'pause'}", *chosen]
                _run("audit", *models, *options, *size.audit.split(), f"--out={folder}")
        names = [f"--name={out / way}={way}" for way in WAYS]
        _run("report", out / test, *names, f"--title={test}", f"--figures={out / test / 'figures'}")
    print(table := frontier(out / MAIN, densities or (1,)))
    write_text(out / "frontier.md", [table, "\n"])


def positions(config: SFTConfig) -> tuple[float, float]:
    """What training the backbone sends through it, and what is read once with no gradient, which counts a third.

    That is the data when surprisal is measured, and the rows on whose states the link alone trains.
    Surprisal's chunks are not known before stage 1, so they count as clauses of at most the same density.
    """
    data, trained = prepare(config), 0.0
    read = float(sum(data.examples[0].lengths) * (config.chunking == "surprisal"))
    for name in config.schedule():
        updates, loss = plan_updates(data.for_stage(name).examples, config, name), stage_loss(name, data, config, 0)
        sample = [episode for index in range(min(len(updates), _SAMPLED_UPDATES)) for episode in updates[index]]
        each, draws = loss.flops(_POSITIONS, sample) / len(sample), [*itertools.chain(*updates.draws)]
        if config.trains_link_alone(name):
            read += each * len({*draws})
        else:
            trained += each * len(draws)
    return trained, read / 3


def at_cost(config: SFTConfig, budget: int) -> SFTConfig:
    """The recipe with the epochs of every stage that trains the backbone scaled by one factor."""
    trained, read = positions(config)
    if budget <= read:
        raise InputError(f"--positions {budget} does not even pay for reading the data once, which takes {read:.0f}")
    factor = (budget - read) / trained
    scaled = {name: stage for name, stage in config.schedule().items() if not config.trains_link_alone(name)}
    stages: dict[str, Stage] = {
        name: stage.model_copy(update={"epochs": stage.epochs * factor}) for name, stage in scaled.items()
    }
    return config.model_copy(update={"stages": config.stages.model_copy(update=stages)})


def frontier(folder: Path, densities: tuple[int, ...]) -> str:
    """Each density beside text, no thought and its controls."""
    text, terse, none = read_results(folder / "baselines" / "summary.json")

    def row(name: str, result: Record, *more: str) -> list[str]:
        against_text = [f"{100 * (result['accuracy'] - text['accuracy']):+.1f}"]
        against_text += [f"{result[key] / (text[key] or 1):.0%}" for key in ("forward_passes", "seconds")]
        return [name, f"{result['accuracy']:.1%}", *against_text, *(more or ("", ""))]

    rows = [["", "accuracy", "against text", "passes", "seconds", "pause control", "gain lost to a swap"]]
    rows += [row("text", text), row("terse text", terse), row("no thought", none)]
    for density in densities:
        hybrid, pause = read_results(folder / f"density-{density}" / "summary.json")
        swapped = read_json(folder / f"density-{density}" / "audit.json")["results"]["swapped"]["change"]
        gain = hybrid["accuracy"] - none["accuracy"]
        lost = f"{-swapped / gain:.0%}" if gain > 0 else "no gain"
        rows.append(row(f"density {density}", hybrid, f"{pause['accuracy']:.1%}", lost))
    return markdown_table(rows)


def _run(*arguments: object) -> None:
    """A command, in this process."""
    try:
        main([*map(str, arguments)])
    except SystemExit as end:
        if end.code:
            raise
