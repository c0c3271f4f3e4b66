"""A method is a way to run a model on problems. Resuming, sharding and scoring are the same for all methods."""

from __future__ import annotations

import functools
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import replace
from itertools import chain, repeat, starmap
from typing import TYPE_CHECKING, Any

from hybridlink.errors import InputError
from hybridlink.model.schemas import tool_schemas
from rollout.teams.roster import NO_CUTS_ON_VLLM, load_roster

if TYPE_CHECKING:
    from eval.tasks.task import Task
    from hybridlink.config.generation import DraftSource, Rules
    from hybridlink.data.problems import Problem
    from hybridlink.episode import Episode
    from hybridlink.model.agent_config import AgentConfig
    from hybridlink.model.hybrid import HybridModel
    from hybridlink.model.messages import Message
    from rollout.engine.async_engine import AsyncEngine
    from rollout.engine.sequence import Request, Rewrite
    from rollout.envs.base import ToolEnvironment
    from rollout.envs.problems import FirstRequest
    from rollout.episode import Policy
    from rollout.options import Generation
    from rollout.teams.team import Team
    from tools.environments.environments import Environments

TEAM_METHODS = ("text_mas", "latent_mas")
DRAFT_METHODS: dict[str, DraftSource] = {"verified": "link", "ngram": "ngram"}
NAMED_DRAFTS: dict[str, DraftSource] = {"text": "none", **DRAFT_METHODS}  # `--draft` does not change these methods.
METHODS = ("hybrid", "text", *DRAFT_METHODS, "baseline", "concise", "no_thought", *TEAM_METHODS)
ENDPOINT = "endpoint"  # This is the one method of a model that is given as a URL.
_BE_CONCISE = "Be concise."
_ANSWER_AT_ONCE = "Give only the final answer, with no explanation."


def choose_method(
    asked: str | None,
    agent_config: AgentConfig | None,
    model: str,
    backend: str = "hf",
    draft: DraftSource | None = None,
) -> str:
    """Return `asked` if the model can run it. The default is what the model was trained for, with that `draft`."""
    natural = "baseline" if agent_config is None else "text" if agent_config.text_only else "hybrid"
    can_draft = bool(agent_config and agent_config.lookahead)
    if asked == "hybrid" and natural != "hybrid":
        raise InputError(f"--method hybrid: {model} has no trained HybridLink; use --method {natural}")
    if asked == "text" and natural == "baseline":
        raise InputError(f"--method text: {model} was not trained as an agent; use --method baseline")
    wanted = NAMED_DRAFTS.get(asked or "", draft)
    flag, name = ("--method", asked) if asked in NAMED_DRAFTS else ("--draft", draft)
    if wanted == "link" and not can_draft:
        raise InputError(f"{flag} {name}: {model} has no lookahead link to draft with; use {flag} ngram")
    if wanted in ("link", "ngram") and backend != "hf":
        raise InputError(f"{flag} {name}: speculative decoding needs --backend hf")
    if asked or natural != "text":
        return asked or natural
    wanted = wanted or ("link" if can_draft and backend == "hf" else "none")
    return next(method for method, source in NAMED_DRAFTS.items() if source == wanted)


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


def as_chat_model(method: str, agent_config: AgentConfig | None) -> bool:
    """Say whether the model is prompted as a plain chat model: with the task's instruction, and no system prompt."""
    return method == "baseline" or (agent_config is None and method not in TEAM_METHODS)


def describe_method(
    engine: AsyncEngine, tools: ToolEnvironment, method: str, task: Task, options: Generation
) -> dict[str, Any]:
    """Return the fields in which a result records its method."""
    instructed = method in TEAM_METHODS or as_chat_model(method, engine.model.agent_config)
    return {
        "span": engine.core.span_for(options.rules).model_dump() if method == "hybrid" else None,
        "instruction": task.instruction if instructed else None,
        "team": _team(engine, tools, method, options).record() if method in TEAM_METHODS else None,
    }


def attempt(
    engine: AsyncEngine,
    tools: ToolEnvironment,
    method: str,
    task: Task,
    seeds: Sequence[int],
    options: Generation,
    rewrites: Sequence[Rewrite] = (),
    environments: Environments | None = None,
    one_at_a_time: bool = False,
) -> Iterator[tuple[int, Episode]]:
    """Run an episode for each of the task's problems and its seed. Yield each with its index as it finishes."""
    check_conversations(method, task, environments is not None)
    team = _team(engine, tools, method, options) if method in TEAM_METHODS else None

    def episode(problem: Problem, seed: int, rewrite: Rewrite | None) -> Coroutine[Any, Any, Episode]:
        def first_request(prompt: Any, schemas: Any) -> Request:
            request = _first_request(engine.model, method, task, options, problem, seed, prompt, schemas)
            return replace(request, rewrite=rewrite)

        if team:
            return team.solve(problem.question, task.instruction, seed, rewrite)
        return solve(engine, tools, environments, task, problem, first_request)

    episodes = starmap(episode, zip(task.problems, seeds, chain(rewrites, repeat(None)), strict=False))
    return enumerate(map(engine.run, episodes)) if one_at_a_time else engine.as_completed(episodes)


async def solve(
    policy: Policy,
    tools: ToolEnvironment,
    environments: Environments | None,
    task: Task,
    problem: Problem,
    first_request: FirstRequest,
) -> Episode:
    """Run a problem's episode. A model that was not trained as an agent is shown the schemas of all `tools`."""
    from rewards.plugins import run_beside_instance
    from rollout.envs.problems import run_problem

    offered = tool_schemas(tools.tools.values()) if policy.model.agent_config is None else []

    def with_tools(prompt: Any, schemas: Any) -> Request:
        own = {schema["function"]["name"] for schema in schemas or ()}
        shown = [schema for schema in offered if schema["function"]["name"] not in own]
        return first_request(prompt, [*shown, *(schemas or ())] if shown else schemas)

    on_end = functools.partial(run_beside_instance, task.environment_functions, problem)
    return await run_problem(policy, tools, environments, problem, with_tools, on_end)


def rules_of(method: str, options: Generation) -> Rules:
    """Only `hybrid` may think latently, and only it takes the checkpoint's drafts by default."""
    if method == "hybrid":
        return options.rules
    draft = NAMED_DRAFTS.get(method, options.draft or "none")
    return options.rules.model_copy(update={"text_only": True, "confidence": None, "draft": draft})


def _first_request(
    model: HybridModel,
    method: str,
    task: Task,
    options: Generation,
    problem: Problem,
    seed: int,
    prompt: Any,
    tools: Any,
) -> Request:
    from rollout.episode import make_request

    plain, thinks = as_chat_model(method, model.agent_config), model.renderer.think >= 0
    lines = [task.instruction * plain, _BE_CONCISE * (method == "concise")]
    lines.append(_ANSWER_AT_ONCE * (method == "no_thought" and not thinks))
    system = problem.system_prompt(options.system_prompt)
    system = (system or "") if plain else system
    prompt = with_instruction(prompt, "\n".join(filter(None, lines)))
    request = make_request(model, prompt, rules_of(method, options), options.sampling, seed, system, tools)
    if method == "no_thought" and thinks:
        return replace(request, prompt=model.renderer.with_empty_think_block(request.prompt))
    return request


def with_instruction(prompt: str | list[Message], instruction: str) -> str | list[Message]:
    """Add a line to the user's last message. `make_request` joins neighbouring messages of one role."""
    if not instruction:
        return prompt
    if isinstance(prompt, str):
        return f"{prompt}\n{instruction}".strip()
    if prompt and prompt[-1]["role"] == "user":
        return [*prompt[:-1], prompt[-1] | {"content": f"{prompt[-1]['content']}\n{instruction}"}]
    return [*prompt, {"role": "user", "content": instruction}]


def _team(engine: AsyncEngine, tools: ToolEnvironment, method: str, options: Generation) -> Team:
    from rollout.teams.team import Team

    return Team(engine, tools, options.model_copy(update={"hand_on": "text"} if method == "text_mas" else {}))
