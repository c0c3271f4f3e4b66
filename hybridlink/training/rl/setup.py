"""Everything that a HybridRL run reads and checks before it starts a process."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hybridlink.data.problems import Problem
from hybridlink.data.toolbox import build_tools, sandbox_name
from hybridlink.data.trajectories import gold_episode
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.markup import tool_line
from hybridlink.model.checkpoint import load_codec, locate, read_profile
from hybridlink.model.hybrid import Profile
from hybridlink.training.rl.config import RewardConfig, RLConfig
from hybridlink.training.rl.prompts import Assignment, PromptStream
from hybridlink.training.sharding import read_deepspeed_config
from hybridlink.training.tracking import check_trackers
from hybridlink.utils.console import log
from tools.base import Tool
from tools.plugins.hosted import HostedFunction


@dataclass(frozen=True)
class Setup:
    folder: Path  # of the model to start from
    profile: Profile  # of the model that will result
    reward: RewardConfig
    reward_functions: list[HostedFunction]  # those of `reward.functions`
    sandbox: str | None
    problems: list[list[Problem]]  # by source
    heldout_problems: list[Assignment]
    heldout_episodes: list[Episode]  # if the validation rows are trajectories as well


def prepare(config: RLConfig, weights: bool = True) -> Setup:
    check_trackers(config.report_to)
    if config.deepspeed:
        read_deepspeed_config(config.deepspeed)
    problems = [source.problems() for source in config.data]
    PromptStream(config, problems).draw(1)  # refuses a faulty mixture
    folder = locate(config.model, weights)
    start = read_profile(folder)
    if start is None:
        raise InputError(f"model {config.model} has not been taught the format; run `hybridlink sft` on it first")
    tools = build_tools(start.tools if config.tools is None else config.tools, config, config.tools is None)
    profile = _profile(config, start, tools)
    for task in config.data:
        task.rules(config.rules).span.applied_to(profile.span)
    reward = config.reward.for_agent(profile.tools, profile.text_only)
    if reward.require_latent and profile.text_only:
        raise InputError("reward.require_latent: a text-only agent can never have a latent span")
    if config.group_size == 1:
        log.warning("With group_size 1 every advantage is 0, so rewards teach nothing.")
    if absent := [name for name in reward.bonus_tools or () if name not in profile.tools]:
        log.warning("reward.bonus_tools lists %s, which the agent does not have, so no episode earns it.", absent[0])
    functions = [HostedFunction(term.function, term.timeout) for term in reward.functions]

    assignments, episodes = [], []
    if validation := config.validation:
        source = validation.data
        assignments = [Assignment(problem, source.scorer, validation.rules, range(1)) for problem in source.problems()]
        if source.has_trajectories():
            codec, context = load_codec(folder)
            rows = (row for row in source.trajectories(config.python) if not row.has_empty_span)
            gold = (gold_episode(row, codec, profile.system_prompt, profile.text_only) for row in rows)
            episodes = [
                episode for episode in gold if episode.length <= min(context, config.rules.max_context or context)
            ]
    return Setup(folder, profile, reward, functions, sandbox_name(tools), problems, assignments, episodes)


def _profile(config: RLConfig, profile: Profile, tools: Sequence[Tool]) -> Profile:
    added = [tool_line(tool.name, tool.description) for tool in tools if tool.name not in profile.tools]
    system = "\n".join([profile.system_prompt or "", *added]).strip() if added else profile.system_prompt
    changes = {
        "tools": tuple(tool.name for tool in tools),
        "system_prompt": system if config.system_prompt is None else config.system_prompt,
        "text_only": profile.text_only or config.rules.text_only,
        "span": config.rules.span.applied_to(profile.span),
        "recipe": (*profile.recipe, config.recipe("rl")),
    }
    return profile.model_copy(update={key: value for key, value in changes.items() if value is not None})
