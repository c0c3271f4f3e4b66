"""`prepare` reads and checks all that a HybridRL run needs, before any process starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hybridlink.data.problems import Problem
from hybridlink.data.sources import Source
from hybridlink.data.toolbox import build_tools, sandbox_name
from hybridlink.data.trajectories import gold_episode
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.markup import tool_line
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_renderer, locate, read_agent_config
from hybridlink.model.schemas import as_trained, schemas_to_store, tool_schemas
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.learner_config import LearnerSettings
from hybridlink.training.rl.prompts import PromptStream, RolloutRequest
from hybridlink.training.rl.reward_config import RewardConfig
from hybridlink.training.sharding import read_deepspeed_config
from hybridlink.training.tracking import check_trackers
from tools.base import Tool
from tools.environments.environments import Environments, open_environments
from tools.plugins.hosted import HostedFunction


@dataclass(frozen=True)
class Setup:
    folder: Path  # This holds the model to start from.
    agent_config: AgentConfig  # This describes the model that will result.
    reward: RewardConfig
    reward_functions: list[HostedFunction]  # These are `reward.functions`, loaded.
    sandbox: str | None
    problems: list[list[Problem]]  # Each source has its list.
    prompts: PromptStream
    heldout_problems: list[RolloutRequest]
    heldout_episodes: list[Episode]  # These exist if the validation rows are trajectories as well.


def prepare(config: RLConfig, weights: bool = True, planned: AgentConfig | None = None) -> Setup:
    """`planned` is the agent that SFT is yet to make of `config.model`, for a dry run."""
    check_trackers(config.report_to)
    if config.deepspeed:
        read_deepspeed_config(config.deepspeed)
    environments = open_environments(config)  # These only describe their tools. Each worker opens its own.
    problems = [_problems(source, config, environments) for source in config.data]
    folder = locate(config.model, weights)
    start = read_agent_config(folder) or planned
    if start is None:
        raise InputError(f"model {config.model} has not been taught the format; run `hybridlink sft` on it first")
    wanted = start.tools if config.tools is None else config.tools
    supplied = environments.tool_names if environments else set()
    tools = build_tools([name for name in wanted if name not in supplied], config, config.tools is None)
    agent_config = _agent_config(config, start, tools, environments)
    check_learner(config.learner_settings, folder, agent_config)
    for task in config.data:
        task.rules(config.rules).span.applied_to(agent_config.span)
        agent_config.with_density(None, task.rules(config.rules).density)
    reward = config.reward.for_agent(agent_config.tools, agent_config.text_only)
    if reward.require_latent and agent_config.text_only:
        raise InputError("reward.require_latent: a text-only agent can never have a latent span")
    if config.group_size == 1 and not config.distillation:
        raise InputError("group_size: with 1 every advantage is 0, so rewards would teach nothing")
    if absent := [name for name in reward.bonus_tools or () if name not in {*agent_config.tools, *supplied}]:
        raise InputError(f"reward.bonus_tools: the agent has no tool called {absent[0]!r}")
    functions = [term.hosted() for term in reward.functions]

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
    prompts = PromptStream(config.data, problems, config.rules, config.group_size, config.seed)
    return Setup(folder, agent_config, reward, functions, sandbox_name(tools), problems, prompts, requests, episodes)


def _problems(source: Source, config: RLConfig, environments: Environments | None) -> list[Problem]:
    if environments is None:
        return source.problems_for_functions() if config.reward.functions else source.problems()

    def check(problem: Problem) -> None:
        name, _ = environments.choose(problem.row)
        if not (problem.answers or config.reward.functions or environments.descriptions[name].gives_reward):
            raise ValueError("nothing would reward it: there is no answer, no get_reward and no reward.functions")

    return source.problems_for_environment(check)


def _agent_config(
    config: RLConfig, agent_config: AgentConfig, tools: Sequence[Tool], environments: Environments | None
) -> AgentConfig:
    """Describe the trained agent. It goes on listing an environment's tool only if its system prompt describes it."""
    supplied = environments.tool_names if environments else set()
    hosted = [tool for own in environments.descriptions.values() for tool in own.tools] if environments else []
    shown = as_trained([*tool_schemas(tools), *hosted], agent_config.tool_schemas)
    shown_names = {schema["function"]["name"] for schema in shown}
    unshown = [schema for schema in agent_config.tool_schemas if schema["function"]["name"] not in shown_names]
    new = [tool for tool in tools if tool.name not in agent_config.tools]
    added = [tool_line(tool.name, tool.description) for tool in new] if agent_config.format == "paper" else []
    system = "\n".join([agent_config.system_prompt or "", *added]).strip() if added else agent_config.system_prompt
    names = [tool.name for tool in tools]
    changes = {
        "tools": (*names, *(name for name in agent_config.tools if name in supplied and name not in names)),
        "system_prompt": system if config.system_prompt is None else config.system_prompt,
        "text_only": agent_config.text_only or config.rules.text_only,
        "span": config.rules.span.applied_to(agent_config.span),
        "confidence": config.rules.confidence,
        "tool_schemas": schemas_to_store([*shown, *unshown]),
        "recipe": (*agent_config.recipe, config.recipe("rl")),
    }
    return agent_config.model_copy(update={key: value for key, value in changes.items() if value is not None})


def check_learner(config: LearnerSettings, folder: Path, agent_config: AgentConfig) -> None:
    """Check what the learner's settings ask of the student and the teacher."""
    if config.latent_rounds and agent_config.text_only:
        raise InputError("latent_rounds: a text-only agent has no latent steps to train")
    if config.latent_rounds and agent_config.lookahead:
        raise InputError("latent_rounds: this is for the paper's link; rewards train merged thoughts without it")
    if config.distillation is None:
        return
    if config.distillation.teacher is None:
        if agent_config.text_only:
            raise InputError("distillation.teacher: name one, since a text-only agent would be its own teacher")
        return
    teacher = locate(config.distillation.teacher, weights=False)
    ours, theirs = (load_renderer(model)[0].tokenizer.get_vocab() for model in (folder, teacher))
    if ours != theirs:
        raise InputError(
            f"distillation.teacher: {config.distillation.teacher} has another vocabulary than {config.model}, "
            "so it cannot score the student's tokens"
        )
