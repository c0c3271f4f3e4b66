"""Everything that a HybridRL run reads and checks before it starts a process."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from hybridlink.data.problems import Problem
from hybridlink.data.sources import Source
from hybridlink.data.toolbox import build_tools, sandbox_name
from hybridlink.data.trajectories import gold_episode
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.markup import tool_line
from hybridlink.model.checkpoint import load_renderer, locate, read_agent_config
from hybridlink.model.hybrid import AgentConfig
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.learner_checks import check_learner
from hybridlink.training.rl.prompts import PromptStream, RolloutRequest
from hybridlink.training.rl.reward_config import RewardConfig
from hybridlink.training.sharding import read_deepspeed_config
from hybridlink.training.tracking import check_trackers
from hybridlink.utils.console import log
from tools.base import Tool
from tools.environments.environments import Environments, open_environments
from tools.plugins.hosted import HostedFunction


@dataclass(frozen=True)
class Setup:
    folder: Path  # of the model to start from
    agent_config: AgentConfig  # of the model that will result
    reward: RewardConfig
    reward_functions: list[HostedFunction]  # those of `reward.functions`
    sandbox: str | None
    problems: list[list[Problem]]  # by source
    heldout_problems: list[RolloutRequest]
    heldout_episodes: list[Episode]  # if the validation rows are trajectories as well


def prepare(config: RLConfig, weights: bool = True, planned: AgentConfig | None = None) -> Setup:
    """`planned` is the agent that SFT is yet to make of `config.model`, for a dry run."""
    check_trackers(config.report_to)
    if config.deepspeed:
        read_deepspeed_config(config.deepspeed)
    environments = open_environments(config)  # to be asked what they have; each worker opens its own
    problems = [_problems(source, config, environments) for source in config.data]
    PromptStream(config, problems).draw(1)  # refuses a faulty mixture
    folder = locate(config.model, weights)
    start = read_agent_config(folder) or planned
    if start is None:
        raise InputError(f"model {config.model} has not been taught the format; run `hybridlink sft` on it first")
    wanted = start.tools if config.tools is None else config.tools
    supplied = environments.tool_names if environments else set()
    tools = build_tools([name for name in wanted if name not in supplied], config, config.tools is None)
    agent_config = _agent_config(config, start, tools, supplied)
    check_learner(config, folder, agent_config)
    for task in config.data:
        task.rules(config.rules).span.applied_to(agent_config.span)
        agent_config.with_density(None, task.rules(config.rules).density)
    reward = config.reward.for_agent(agent_config.tools, agent_config.text_only)
    if reward.require_latent and agent_config.text_only:
        raise InputError("reward.require_latent: a text-only agent can never have a latent span")
    if config.group_size == 1:
        log.warning("With group_size 1 every advantage is 0, so rewards teach nothing.")
    if absent := [name for name in reward.bonus_tools or () if name not in {*agent_config.tools, *supplied}]:
        log.warning("reward.bonus_tools lists %s, which the agent does not have, so no episode earns it.", absent[0])
    functions = [HostedFunction(term.function, term.timeout, term.processes) for term in reward.functions]

    requests, episodes = [], []
    if validation := config.validation:
        source, density = validation.data, validation.rules.density
        agent_config.with_density(None, density)
        heldout = _problems(source, config, environments)
        requests = [RolloutRequest(problem, source.scorer, validation.rules, range(1)) for problem in heldout]
        if source.has_trajectories():
            renderer, context = load_renderer(folder)
            rows = (row for row in source.trajectories(config.python) if not row.has_empty_span)
            own_prompts, system = config.system_prompt is None, agent_config.system_prompt
            gold = (
                gold_episode(
                    row,
                    renderer,
                    agent_config.with_density((own_prompts and row.system) or system, density),
                    agent_config.text_only,
                )
                for row in rows
            )
            episodes = [
                episode for episode in gold if episode.length <= min(context, config.rules.max_context or context)
            ]
    if environments:
        environments.close()
    return Setup(folder, agent_config, reward, functions, sandbox_name(tools), problems, requests, episodes)


def _problems(source: Source, config: RLConfig, environments: Environments | None) -> list[Problem]:
    if environments is None:
        return source.problems_for_functions() if config.reward.functions else source.problems()

    def check(problem: Problem) -> None:
        name, _ = environments.choose(problem.row)
        if not (problem.answers or config.reward.functions or environments.descriptions[name].gives_reward):
            raise ValueError("nothing would reward it: there is no answer, no get_reward and no reward.functions")

    return source.problems_for_environment(check)


def _agent_config(
    config: RLConfig, agent_config: AgentConfig, tools: Sequence[Tool], supplied: Collection[str]
) -> AgentConfig:
    """Of the tools `supplied` by environments, it goes on listing those that its system prompt describes."""
    new = [tool for tool in tools if tool.name not in agent_config.tools]
    added = [tool_line(tool.name, tool.description) for tool in new] if agent_config.format == "paper" else []
    system = "\n".join([agent_config.system_prompt or "", *added]).strip() if added else agent_config.system_prompt
    names = [tool.name for tool in tools]
    changes = {
        "tools": (*names, *(name for name in agent_config.tools if name in supplied and name not in names)),
        "system_prompt": system if config.system_prompt is None else config.system_prompt,
        "text_only": agent_config.text_only or config.rules.text_only,
        "span": config.rules.span.applied_to(agent_config.span),
        "recipe": (*agent_config.recipe, config.recipe("rl")),
    }
    return agent_config.model_copy(update={key: value for key, value in changes.items() if value is not None})
