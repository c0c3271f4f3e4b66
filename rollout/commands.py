"""These are the commands `hybridlink ask` and `hybridlink chat`."""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from hybridlink.config.flags import parse_with
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.utils.console import log, printable
from rollout.options import Generation
from rollout.teams.roster import TeamOptions
from rollout.transcript import transcript
from tools.settings import EnvironmentSettings

if TYPE_CHECKING:
    from rollout.agent import Conversation, Row


class _Options(EnvironmentSettings, Generation):
    """Both commands take these options."""


def ask(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Answer one question. The reply streams to stdout, and its cost goes to stderr."""
    parser.add_argument("question")
    _add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one episode record")
    args, options = parse_with(_Options, parser, argv)
    if not args.question.strip():
        parser.error("the question is empty")
    if options.team:
        if options.environment or args.row:
            parser.error("a --team takes no --environment and no --row")
        episode = _ask_team(args.model, args.question, options)
        print(json.dumps(episode.record()) if args.json else printable(transcript(episode.record())))
        log.info(cost_line(episode))
        return
    with closing(_open(args.model, options, args.row)) as conversation:
        if args.json:
            print(json.dumps(conversation.send(args.question).record()))
        else:
            _reply(conversation, args.question)


def chat(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Hold a conversation on one KV cache. Each line is a turn; end with Ctrl-D."""
    _add_arguments(parser)
    args, options = parse_with(_Options, parser, argv, hidden=TeamOptions.model_fields)
    with closing(_open(args.model, options, args.row)) as conversation, suppress(EOFError):
        while True:
            try:
                if message := input("> " if sys.stdin.isatty() else "").strip():
                    _reply(conversation, message)
            except InputError as error:
                log.error("error: %s", error)


def cost_line(episode: Episode) -> str:
    counts = f"{episode.text_tokens} text tokens + {episode.latent_steps} latent steps"
    counts += f" - {drafted} drafted" if (drafted := episode.kv_positions - episode.forward_passes) else ""
    return f"[{counts} = {episode.forward_passes} forward passes; tool calls: {episode.tool_calls}; end: {episode.end}]"


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="folder or Hub id")
    parser.add_argument("--row", type=_json_object, default={}, help="a JSON object for the --environment's `reset`")


def _json_object(text: str) -> Row:
    try:
        return {**json.loads(text)}
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError("expected a JSON object") from None


def _open(name: str, options: _Options, row: Row) -> Conversation:
    from rollout.agent import Agent
    from rollout.loading import open_engine, open_tools
    from tools.environments.environments import open_environments

    environments = open_environments(options)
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
