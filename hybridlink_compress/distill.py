"""`hybridlink data distill` writes a model's own right episodes as trajectories.

They are in the paper's format. With an environment or reward functions they are chats, whose reasoning is all latent.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from eval.runner.in_memory import final_answer
from eval.runner.reward_functions import RewardFunctions
from eval.tasks.grading import Grader
from eval.tasks.task import Task, check_environments
from hybridlink.config.generation import Span
from hybridlink.data.problems import Problem
from hybridlink.episode import Episode, Observation
from hybridlink.errors import InputError, RunStopped
from hybridlink.markup import LATENT
from hybridlink.model.checkpoint import load_renderer, locate
from hybridlink.model.renderer import Renderer
from hybridlink.utils.console import log
from hybridlink.utils.files import write_jsonl
from hybridlink.utils.published import public_name
from hybridlink.utils.results import Record
from hybridlink_compress.options import DistillOptions
from hybridlink_compress.sampling import flaw_of, sample
from hybridlink_compress.traces import label, trace_of
from hybridlink_compress.trajectories import training_sample
from rollout.backends.load import fit_backend
from tools.environments.environments import open_environments


def write_right_episodes(model: str, task: Task, options: DistillOptions, out: Path) -> None:
    bounds, folder = options.span.applied_to(Span()), locate(model)
    grader, (renderer, _) = Grader(task, options.python), load_renderer(folder)
    if environments := open_environments(options):
        check_environments(environments, [task], scored=not options.reward_functions)
    rewards = RewardFunctions(options.reward_functions, [task], environments)

    def judge(problem: Problem, episode: Episode) -> Record:
        return judged(problem, episode, grader, task.scorer, renderer, as_chat=options.runs_user_code)

    sampling = fit_backend(options, [folder]).for_sampling()
    samples = sample(folder, task, sampling, judge, out, environments, rewards)
    counts = Counter(record["verdict"] for record in samples)
    report = f"{counts.total()} episodes: " + ", ".join(f"{count} {what}" for what, count in counts.most_common())
    starts = range(0, len(samples), options.samples)
    kept = [shortest(samples[start : start + options.samples], options.keep) for start in starts]
    solved = sum(map(bool, kept))
    if not (traces := [trace for own in kept for trace in own]):
        raise InputError(f"{task.source}: no episode can be kept; try more --samples or a higher --budget. {report}")
    if options.runs_user_code:
        write_jsonl(out, (trace["row"] for trace in traces))
        log.info("%s.\nWrote %s: %d chats, for %d of %d problems.", report, out, len(traces), solved, len(kept))
        return
    rows = label(traces, options.share, bounds, renderer, public_name(model))
    if not (latent := sum(any(LATENT in step["assistant"] for step in row["rounds"]) for row in rows)):
        advice = "raise --share, lower --span.min-steps, or ask for reasoning in --instruction"
        raise InputError(f"{task.source}: no step became latent; {advice}. {report}")
    write_jsonl(out, rows)
    message = "%s.\nWrote %s: %d model-labelled rows, for %d of %d problems; %d have a latent span."
    log.info(message, report, out, len(rows), solved, len(kept), latent)


def judged(
    problem: Problem, episode: Episode, grader: Grader, scorer: str, renderer: Renderer, as_chat: bool = False
) -> Record:
    """Return the episode's `verdict`, and if it scores 1 or more its `trace` and its `length`."""
    if flaw := flaw_of(episode):
        return {"verdict": flaw}
    answer = final_answer(episode, scorer)
    if (score := grader(problem, answer, reward=episode.reward).score) is None:
        raise RunStopped(f"the sandbox failed on problem {problem.id}; the same command goes on from there")
    if score < 1:
        return {"verdict": "wrong"}
    offered = {tool["function"]["name"] for tool in episode.segments[0].tools}  # type: ignore[union-attr]
    unknown = offered and any(result.tool not in offered for result in episode.of_type(Observation))
    written = f"```python\n{answer}\n```" if scorer == "code" else f"\\boxed{{{answer}}}"
    trace = training_sample(episode, renderer, scorer) if as_chat else trace_of(problem, episode, written, renderer)
    if unknown or not (trace and "row" in trace):
        return {"verdict": "malformed"}
    return {"verdict": "right", "trace": trace, "length": episode.kv_positions}


def shortest(samples: Sequence[Record], keep: int) -> list[Record]:
    """Choose the traces of a problem's shortest right episodes that differ."""
    right = sorted((record for record in samples if "trace" in record), key=lambda record: record["length"])
    return [*{repr(record["trace"]["row"]): record["trace"] for record in right}.values()][:keep]
