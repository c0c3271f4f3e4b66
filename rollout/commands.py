"""These are the commands `hybridlink ask` and `hybridlink chat`."""

from __future__ import annotations

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from hybridlink.config.flags import parse_with
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.utils.console import log, printable
from rollout.options import Generation
from rollout.teams.roster import TeamOptions
from rollout.transcript import transcript
from tools.settings import EnvironmentSettings

if TYPE_CHECKING:
    from rollout.agent import Conversation


class _ChatOptions(EnvironmentSettings, Generation):
    pass


def ask(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Answer one question. The reply streams to stdout, and its cost goes to stderr."""
    parser.add_argument("question")
    parser.add_argument("--model", required=True, help="folder or Hub id")
    parser.add_argument("--json", action="store_true", help="print one episode record")
    args, options = parse_with(Generation, parser, argv)
    if not args.question.strip():
        parser.error("the question is empty")
    if options.team:
        episode = _ask_team(args.model, args.question, options)
        print(json.dumps(episode.record()) if args.json else printable(transcript(episode.record())))
        log.info(cost_line(episode))
    elif args.json:
        print(json.dumps(_open(args.model, options).send(args.question).record()))
    else:
        _reply(_open(args.model, options), args.question)


def chat(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Hold a conversation on one KV cache. Each line is a turn; end with Ctrl-D."""
    parser.add_argument("--model", required=True, help="folder or Hub id")
    parser.add_argument("--row", type=json.loads, default={}, help="a JSON object for the --environment's `reset`")
    args, options = parse_with(_ChatOptions, parser, argv, hidden=TeamOptions.model_fields)
    if not isinstance(args.row, dict):
        parser.error("--row: expected a JSON object")
    conversation = _open(args.model, options, args.row)
    while True:
        try:
            message = input("> " if sys.stdin.isatty() else "").strip()
            if message:
                _reply(conversation, message)
        except InputError as error:
            log.error("error: %s", error)
        except EOFError:
            return


def cost_line(episode: Episode) -> str:
    counts = f"{episode.text_tokens} text tokens + {episode.latent_steps} latent steps"
    counts += f" - {drafted} drafted" if (drafted := episode.kv_positions - episode.forward_passes) else ""
    return f"[{counts} = {episode.forward_passes} forward passes; tool calls: {episode.tool_calls}; end: {episode.end}]"


def _open(name: str, options: Generation, row: dict[str, Any] | None = None) -> Conversation:
    from rollout.agent import Agent
    from rollout.loading import open_engine, open_tools
    from tools.environments.environments import open_environments

    environments = open_environments(options) if isinstance(options, EnvironmentSettings) else None
    engine = open_engine(name, options)
    agent = Agent(engine, open_tools(engine.model, options, environments), options.system_prompt, environments)
    return agent.chat(rules=options.rules, sampling=options.sampling, seed=options.seed, row=row)


def _ask_team(name: str, question: str, options: Generation) -> Episode:
    from rollout.loading import open_engine, open_tools
    from rollout.teams.team import Team

    engine = open_engine(name, options)
    return engine.run(Team(engine, open_tools(engine.model, options), options).solve(question, "", options.seed))


def _reply(conversation: Conversation, message: str) -> None:
    episode = conversation.send(message, lambda text: print(printable(text), end="", flush=True))
    print(flush=True)
    log.info(cost_line(episode.last_turn()))
