"""HybridRL rewards correctness, format, tool use and cost, each read from what the model itself wrote."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hybridlink import markup
from hybridlink.data.problems import Problem
from hybridlink.episode import Episode, Observation, Prompt, Text, Thought
from hybridlink.model.messages import reply_text, to_messages
from hybridlink.training.rl.reward_config import Cost, RewardConfig
from rewards.plugins import Attempt, Result, evaluate, evaluate_trl, is_trl
from rewards.scorers.extraction import answer_block, prediction, strict_prediction
from rewards.scorers.registry import score
from tools.plugins.hosted import HostedFunction


@dataclass(frozen=True)
class Reward:
    score: float  # This is the environment's reward, or else the answer's score from 0 to 1, before any weight.
    well_formed: bool
    total: float
    own: dict[str, Result] = field(default_factory=dict)  # The user's functions gave these, before their weights.


def reward(episode: Episode, problem: Problem, scorer: str, config: RewardConfig) -> Reward:
    by_answer = episode.reward is None and bool(problem.answers)
    right = score(_answer(episode, scorer), problem.answers, scorer) if by_answer else episode.reward or 0.0
    if by_answer and episode.format == "paper":
        formed = well_formed(episode.last_turn(), bool(config.require_latent))
    else:
        formed = well_formed_conversation(episode, bool(config.require_latent))
    used = {result.tool for result in episode.of_type(Observation) if result.status == "ok"}
    bonus = right > 0 and bool(config.bonus_tools) and used >= set(config.bonus_tools or ())
    return Reward(right, formed, config.correct * right - config.format * (not formed) + (config.tool or 0) * bonus)


def with_functions(
    base: Reward,
    episode: Episode,
    problem: Problem,
    scorer: str,
    config: RewardConfig,
    functions: Sequence[HostedFunction],
    max_steps: int = 1,
) -> Reward:
    results = [
        {"tool": result.tool, "status": result.status, "text": markup.unwrap_result(result.text)}
        for result in episode.of_type(Observation)
    ]
    attempt = Attempt(
        id=problem.id,
        question=problem.question,
        answers=problem.answers,
        output=episode.completion_text,
        prediction=_answer(episode, scorer),
        score=base.score,
        well_formed=base.well_formed,
        end_reason=episode.end,
        results=results,
        text_tokens=episode.text_tokens,
        latent_steps=episode.latent_steps,
        forward_passes=episode.forward_passes,
        kv_positions=episode.kv_positions,
        messages=to_messages(episode),
        row=problem.row,
    )
    own = {
        function.name: evaluate_trl(function, episode, problem, max_steps)
        if is_trl(function, problem.row)
        else evaluate(function, attempt)
        for function in functions
    }
    added = sum(term.weight * result.reward for term, result in zip(config.functions, own.values(), strict=True))
    return replace(base, total=base.total + added, own=own)


def with_cost(rewards: Sequence[Reward | None], episodes: Sequence[Episode], cost: Cost) -> list[Reward | None]:
    """Only episodes that are wholly right and well formed compete, so nothing else can gain by being short."""
    prices = {
        index: episode.kv_positions + cost.tool_call * episode.tool_calls
        for index, (earned, episode) in enumerate(zip(rewards, episodes, strict=True))
        if earned and earned.score >= 1 and earned.well_formed
    }
    bonuses = {index: cost.weight * min(prices.values()) / price for index, price in prices.items()}
    return [
        earned and replace(earned, total=earned.total + bonuses.get(index, 0)) for index, earned in enumerate(rewards)
    ]


def _answer(episode: Episode, scorer: str) -> str | None:
    """The chat format has no box, so there the answer is what a reader would take from a finished reply."""
    if episode.format == "paper":
        return strict_prediction(episode.completion_text)
    return prediction(reply_text(episode), scorer) if episode.end == "eos" else None


def well_formed_conversation(episode: Episode, require_latent: bool) -> bool:
    """Without a boxed answer, the last reply must be finished, spans closed, and calls readable."""
    thoughts = list(episode.of_type(Thought))
    return (
        episode.end == "eos"
        and all(thought.closed for thought in thoughts)
        and (bool(thoughts) or not require_latent)
        and not any(result.call and result.call.problem for result in episode.of_type(Observation))
    )


def well_formed(episode: Episode, require_latent: bool) -> bool:
    opens_think = next(episode.of_type(Prompt)).opens_think
    words = episode.completion_text
    thoughts = list(episode.of_type(Thought))
    own_text = "".join(text.text for text in episode.of_type(Text))
    calls = [len(re.findall(rf"<{slash}(?:{'|'.join(markup.CALL_TAGS)})>", own_text)) for slash in ("", "/")]
    return (
        words.count(markup.THINK) + opens_think == words.count(markup.END_THINK) >= 1
        and all(thought.closed for thought in thoughts)
        and (bool(thoughts) or not require_latent)
        and words.count("<answer>") == words.count("</answer>") == 1
        and "\\boxed{" in (answer_block(words) or "")
        and calls == [episode.tool_calls] * 2
        and markup.RESULT not in own_text
    )
