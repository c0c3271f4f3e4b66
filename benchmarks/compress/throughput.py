"""Measure GSM8K replies a second in a full batch: the chat model on stock vLLM, and merged thoughts on ours."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean

from eval.runner.in_memory import final_answer
from eval.runner.options import EvalOptions
from eval.runner.worker import Worker
from eval.tasks.task import Selection, Task, load_task
from hybridlink.model.checkpoint import load_renderer, locate
from hybridlink.model.devices import pick_device, pick_dtype
from hybridlink.utils.digests import weights_digest
from hybridlink.utils.files import read_json, write_json
from hybridlink.utils.results import Record, markdown_table
from rewards.scorers.extraction import prediction
from rewards.scorers.registry import score

Answer = Callable[[Task], list[str | None]]  # It generates a reply to each problem, and extracts the answers.
CONTEXT = 1024
WARM_UP = 8  # Each side first answers this many training questions, untimed.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the --out of `hybridlink compress`")
    parser.add_argument("--model", required=True, help="the chat model that was compressed")
    parser.add_argument("--data", required=True, help="a folder that holds gsm8k/")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--budget", type=int, default=400)
    parser.add_argument("--side", choices=["stock", "merged"], help="measure only this one, in this process")
    args = parser.parse_args()
    path, folders = args.run / "throughput.json", {"stock": locate(args.model), "merged": args.run / "final"}
    confidence = read_json(args.run / "eval" / "summary.json")["verdict"]["confidence"]
    inputs = {"batch": args.batch, "budget": args.budget, "confidence": confidence}
    inputs["fingerprints"] = [*map(weights_digest, folders.values())]

    def stored() -> Record:
        found = read_json(path) if path.exists() else {}
        return found if inputs.items() <= found.items() else inputs

    if args.side:
        with (stock if args.side == "stock" else merged)(folders[args.side], args.batch, args.budget) as answer:
            write_json(path, stored() | {args.side: measure(answer, args.data)})
        return
    for side in folders:
        if side not in stored():  # vLLM gives its memory back only when its process ends.
            subprocess.run([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--side", side], check=True)
    found = stored()
    ratio = found["merged"]["replies_per_second"] / found["stock"]["replies_per_second"]
    write_json(path, found | {"ratio": ratio})
    header = [f"{args.batch} sequences on {found['stock']['device']}", "accuracy", "replies a second"]
    rows = [[side, f"{found[side]['accuracy']:.1%}", f"{found[side]['replies_per_second']:.1f}"] for side in folders]
    print(markdown_table([header, *rows]))
    print(f"Merged thoughts give {ratio:.2f} times the replies a second of stock vLLM.")


def measure(answer: Answer, data: str) -> Record:
    answer(load_task("gsm8k", data, WARM_UP, "", Selection(split="train")))
    task = load_task("gsm8k", data, None, "")
    start = time.perf_counter()
    answers = answer(task)
    seconds = time.perf_counter() - start
    scores = [score(own, problem.answers, "math") for own, problem in zip(answers, task.problems, strict=True)]
    found = {"n": len(scores), "accuracy": fmean(scores), "seconds": seconds, "device": pick_device().type}
    return found | {"replies_per_second": len(scores) / seconds}


@contextmanager
def stock(folder: Path, batch: int, budget: int) -> Iterator[Answer]:
    from vllm import LLM, SamplingParams

    device, (renderer, context) = pick_device(), load_renderer(folder)
    llm = LLM(
        str(folder),
        dtype=str(pick_dtype(device)).removeprefix("torch."),
        max_model_len=min(context, CONTEXT),
        max_num_seqs=batch,
        enforce_eager=device.type == "cpu",
        **({"gpu_memory_utilization": 0.8} if device.type == "cuda" else {}),
    )
    sampling = SamplingParams(temperature=0, max_tokens=budget, stop_token_ids=[*renderer.stop_ids], detokenize=False)

    def answer(task: Task) -> list[str | None]:
        prompts = [{"prompt_token_ids": renderer.prompt(problem.question, None).ids} for problem in task.problems]
        replies = [output.outputs[0] for output in llm.generate(prompts, sampling, use_tqdm=False)]
        return [
            prediction(renderer.decode([*reply.token_ids]), "math") if reply.finish_reason == "stop" else None
            for reply in replies
        ]

    try:
        yield answer
    finally:
        llm.llm_engine.engine_core.shutdown()  # Otherwise Python waits for vLLM's processes when it exits.


@contextmanager
def merged(folder: Path, batch: int, budget: int) -> Iterator[Answer]:
    """The loop guard is off, since stock vLLM has none to cut a reply short."""
    rules = {"budget": budget, "max_context": min(load_renderer(folder)[1], CONTEXT), "loop_window": 0}
    options = EvalOptions.model_validate(rules | {"backend": "vllm_native", "engine": {"max_batch": batch}})
    worker = Worker(folder, options, with_tools=False)

    def answer(task: Task) -> list[str | None]:
        episodes = dict(worker.attempt("hybrid", task, range(len(task.problems))))
        return [final_answer(episodes[index], "math") for index in sorted(episodes)]

    with closing(worker):
        yield answer


if __name__ == "__main__":
    main()
