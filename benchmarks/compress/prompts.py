"""Write the training questions of MAWPS, ASDiv and GSM8K as one file of prompts."""

import argparse
from pathlib import Path

from eval.tasks.task import Selection, load_task
from hybridlink.utils.files import write_jsonl

COLUMNS = {"mawps": {"question": "question_text"}, "asdiv_a": None, "gsm8k": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds NAME/train.jsonl.gz")
    parser.add_argument("out", type=Path)
    parser.add_argument("--per-set", type=int, default=1200, help="the most questions from each of the three")
    args = parser.parse_args()
    rows = []
    for name, columns in COLUMNS.items():
        task = load_task("qa", str(args.data / name / "train.jsonl.gz"), args.per_set, part=Selection(columns=columns))
        for problem in task.problems:
            answer = problem.answers[0].partition(" (")[0]  # ASDiv's answers end with a unit in brackets.
            rows.append({"id": f"{name}-{problem.id}", "question": problem.question, "answer": answer})
    write_jsonl(args.out, rows)


if __name__ == "__main__":
    main()
