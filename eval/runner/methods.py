"""The ways to run a model on problems. Resuming, sharding, back ends and scoring know nothing of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, repeat, starmap
from typing import TYPE_CHECKING, Any

from hybridlink.errors import InputError
from rollout.teams.roster import NO_CUTS_ON_VLLM, load_roster

if TYPE_CHECKING:
    from eval.tasks.task import Task
    from hybridlink.data.problems import Problem
    from hybridlink.episode import Episode
    from hybridlink.model.hybrid import AgentConfig
    from rollout.engine.sequence import Request, Rewrite
    from rollout.envs.loop import AgentLoop, RolloutCoroutine
    from rollout.options import Generation
    from rollout.teams.team import Team
    from tools.environments.environments import Environments

TEAM_METHODS = ("text_mas", "latent_mas")
METHODS = ("hybrid", "text", "baseline", *TEAM_METHODS)


def choose_method(asked: str | None, agent_config: AgentConfig | None, model: str) -> str:
    natural = "baseline" if agent_config is None else "text" if agent_config.text_only else "hybrid"
    if asked == "hybrid" and natural != "hybrid":
        raise InputError(f"--method hybrid: {model} has no trained HybridLink; use --method {natural}")
    if asked == "text" and natural == "baseline":
        raise InputError(f"--method text: {model} was not trained as an agent; use --method baseline")
    return asked or natural


def check_team(methods: Sequence[str], options: Generation, backend: str) -> None:
    """Refuse team options that would be ignored or cannot work, before any model is loaded."""
    if options.team and not {*methods} & {*TEAM_METHODS, "baseline"}:
        raise InputError(f"--team needs --method {' or '.join(TEAM_METHODS)}")
    if "latent_mas" in methods and options.hand_on == "text":
        raise InputError("use --method text_mas in place of --hand-on text, so that the results are labelled as such")
    if "latent_mas" in methods and backend == "vllm_native":
        raise InputError(
            "--method latent_mas needs the embedding matrices, which vllm_native keeps inside vLLM; use vllm"
        )
    if "latent_mas" in methods and backend == "vllm":
        options.refuse_cuts(NO_CUTS_ON_VLLM)
    load_roster(options.team)


def check_conversations(method: str, task: Task, in_environment: bool) -> None:
    if method in TEAM_METHODS and (in_environment or any(problem.history for problem in task.problems)):
        raise InputError(f"a team ({method}) answers single questions: it takes no --environment and no earlier turns")


def uses_tools(method: str) -> bool:
    return method != "baseline"


def describe_method(engine: AgentLoop, method: str, task: Task, options: Generation) -> dict[str, Any]:
    """What a result records of its method."""
    return {
        "span": engine.span_for(options.rules).model_dump() if method == "hybrid" else None,
        "instruction": task.instruction if method in ("baseline", *TEAM_METHODS) else None,
        "team": _team(engine, method, options).record() if method in TEAM_METHODS else None,
    }


def _team(engine: AgentLoop, method: str, options: Generation) -> Team:
    from rollout.teams.team import Team

    return Team(engine, options.model_copy(update={"hand_on": "text"} if method == "text_mas" else {}))


def attempt(
    engine: AgentLoop,
    method: str,
    task: Task,
    seeds: Sequence[int],
    options: Generation,
    rewrites: Sequence[Rewrite] = (),
    environments: Environments | None = None,
) -> Iterator[tuple[int, Episode]]:
    """One episode for each of the task's problems and its seed, with the problem's index, as each finishes."""
    from rollout.agent import make_request, offered_tools
    from rollout.envs.hosted import problem_episode

    check_conversations(method, task, environments is not None)
    jobs = zip(task.problems, seeds, chain(rewrites, repeat(None)), strict=False)
    if method in TEAM_METHODS:
        team = _team(engine, method, options)
        return engine.run_rollouts(
            team.solve(one.question, task.instruction, seed, rewrite) for one, seed, rewrite in jobs
        )
    rules = options.rules.model_copy(update={"text_only": options.text_only or method != "hybrid"})
    offered = offered_tools(engine)

    def episode(problem: Problem, seed: int, rewrite: Rewrite | None) -> RolloutCoroutine:
        system = problem.system_prompt(options.system_prompt)
        if method == "baseline":
            system = system or ""
            if task.instruction:
                problem = replace(problem, question=f"{problem.question}\n{task.instruction}".strip())

        def first_request(prompt: Any, tools: Any) -> Request:
            request = make_request(engine.model, prompt, rules, options.sampling, seed, system, tools)
            return replace(request, rewrite=rewrite)

        return problem_episode(engine, environments, problem, first_request, offered)

    return engine.run_rollouts(starmap(episode, jobs))
