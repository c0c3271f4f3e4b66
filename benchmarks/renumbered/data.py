"""Any number of word problems from GSM8K's training split, written out for each way to think."""

import argparse
import itertools
import math
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.renumbered.templates import Template, template_of
from hybridlink.data.io.readers import read_rows
from hybridlink.errors import InputError
from hybridlink.utils.console import log, positive, progress
from hybridlink.utils.files import new_folder, write_jsonl

Problem = dict[str, Any]

# From a problem's steps, such as `48/2=24`, to its think block. The answer alone follows that.
FORMS: dict[str, Callable[[list[str]], str]] = {
    "equations": lambda steps: f"<latent>{';'.join(steps)}</latent>",
    "results": lambda steps: ";".join(step.rpartition("=")[2] for step in steps[:-1]),
    "none": lambda steps: "",
}
_HELD_OUT = 10  # one template in so many is kept for the test of new wording
_VALIDATION = 5  # the tests are so many times as large as the validation set
_NEAR_COPY = 0.7  # the share of their words that two questions have in common
_PATIENCE = 20  # draws in a row that give nothing new, after which a template is used up


def write_data(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Draw new numbers for GSM8K's calculator notes. Writes a training file for each form, and held-out sets."""
    parser.add_argument("file", help="GSM8K's training split, with `question` and `answer`")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--count", "-n", type=positive, default=100_000, help="training problems (default: 100000)")
    parser.add_argument("--test-count", type=positive, default=1000, help="problems in each test (default: 1000)")
    parser.add_argument("--templates", type=positive, help="train on this many templates only")
    parser.add_argument("--max-number", type=positive, help="no drawn number and no result is larger")
    parser.add_argument("--max-steps", type=positive, help="leave out templates with more steps")
    parser.add_argument("--max-words", type=positive, help="leave out templates with a longer question")
    parser.add_argument("--exclude", metavar="FILE", help="a test set, whose near copies are left out")
    parser.add_argument("--seed", type=int, default=0, help="of the split and the draws (default: 0)")
    args = parser.parse_args(argv)
    if args.out.exists():
        raise InputError(f"--out {args.out} exists; name a new folder")
    rng, largest = random.Random(args.seed), args.max_number or math.inf
    templates = [
        one
        for one in read_templates(args.file, args.exclude)
        if len(one.steps) <= (args.max_steps or math.inf) and len(one.question.split()) <= (args.max_words or math.inf)
    ]
    rng.shuffle(templates)
    templates = [one for one in templates if one.draw(rng, largest)]
    if len(templates) < 2:
        raise InputError(f"{args.file}: {len(templates)} rows give a template; it needs notes such as <<48/2=24>>")
    held = max(1, len(templates) // _HELD_OUT)
    unseen, seen, taken = templates[:held], templates[held:], set[str]()
    validation_count = math.ceil(args.test_count / _VALIDATION)
    if args.templates:
        share = math.ceil((args.count + args.test_count + validation_count) / args.templates)
        seen = _most_varied(seen, args.templates, share, rng, largest)
    tests = {
        "new-numbers": [*_draw(seen, args.test_count, rng, largest, taken)],
        "new-wording": [*_draw(unseen, args.test_count, rng, largest, taken)],
        "validation": [*_draw(seen, validation_count, rng, largest, taken)],
    }
    training = [*progress("drawing", args.count, _draw(seen, args.count, rng, largest, taken))]
    rng.shuffle(training)
    with new_folder(args.out) as folder:
        for name, problems in tests.items():
            write_jsonl(folder / f"{name}.jsonl", problems)
        for name, form in FORMS.items():
            rounds = ([{"assistant": f"<think>{form(one['steps'])}</think>{one['answer']}"}] for one in training)
            write_jsonl(
                folder / f"{name}.jsonl", (one | {"rounds": own} for one, own in zip(training, rounds, strict=True))
            )
    log.info("Wrote %s: %d problems from %d templates; %d more are held out.", args.out, args.count, len(seen), held)


def read_templates(file: str, exclude: str | None = None) -> list[Template]:
    tests = [_words(str(row.require("question", "question"))) for row in read_rows(exclude)] if exclude else []
    templates = {}
    for index, row in enumerate(read_rows(file)):
        question, solution = (str(row.require(name, name)) for name in ("question", "answer"))
        if template := template_of(f"gsm8k-{index}", question, solution):
            own = _words(question)
            if not any(len(own & other) >= _NEAR_COPY * len(own | other) for other in tests):
                templates[own] = template  # one for each wording, or a held-out one could be trained on
    return [*templates.values()]


def _words(question: str) -> frozenset[str]:
    return frozenset(re.findall("[a-z]+", question.lower()))


def _most_varied(
    templates: list[Template], count: int, share: int, rng: random.Random, largest: float
) -> list[Template]:
    """The first that have `share` problems each, or else those with the most. The tests could use up a smaller one."""
    sizes = {}
    for template in templates:
        sizes[template] = sum(1 for _ in itertools.islice(_in_turns([template], rng, largest, set()), share))
        if [*sizes.values()].count(share) == count:
            break
    return sorted(sizes, key=lambda template: -sizes[template])[:count]


def _draw(
    templates: list[Template], count: int, rng: random.Random, largest: float, taken: set[str]
) -> Iterator[Problem]:
    drawn = 0
    for problem in itertools.islice(_in_turns(templates, rng, largest, taken), count):
        yield problem
        drawn += 1
    if drawn < count:
        advice = "ask for fewer, or raise --max-number or --templates"
        raise InputError(f"{len(templates)} templates gave {drawn} problems of the {count} asked for; {advice}")


def _in_turns(templates: list[Template], rng: random.Random, largest: float, taken: set[str]) -> Iterator[Problem]:
    """Until all are used up. No question comes twice, in this call or in another with the same `taken`."""
    failures = dict.fromkeys(templates, 0)
    while failures:
        for template in [*failures]:
            if (problem := template.draw(rng, largest)) and problem["question"] not in taken:
                taken.add(problem["question"])
                failures[template] = 0
                yield problem
            elif failures[template] == _PATIENCE:
                del failures[template]
            else:
                failures[template] += 1
