"""`hybridlink ask` and `hybridlink chat`."""

from __future__ import annotations

import argparse
import json
import sys
from typing import TYPE_CHECKING

from hybridlink.console import log, printable
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from rollout.options import Generation, parse_with_generation

if TYPE_CHECKING:
    from rollout.agent import Conversation


def ask(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Answer one question. The reply streams to stdout, and its cost goes to stderr."""
    parser.add_argument("question")
    parser.add_argument("--model", required=True, help="folder or Hub id")
    parser.add_argument("--json", action="store_true", help="print one episode record")
    args, options = parse_with_generation(parser, argv)
    if not args.question.strip():
        parser.error("the question is empty")
    conversation = _open(args.model, options)
    if args.json:
        print(json.dumps(conversation.send(args.question).record()))
    else:
        _reply(conversation, args.question)


def chat(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """A conversation on one working memory. Each line is a turn; end with Ctrl-D."""
    parser.add_argument("--model", required=True, help="folder or Hub id")
    args, options = parse_with_generation(parser, argv)
    conversation = _open(args.model, options)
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
    return f"[{counts} = {episode.forward_passes} forward passes; tool calls: {episode.tool_calls}; end: {episode.end}]"


def _open(name: str, options: Generation) -> Conversation:
    from hybridlink.model.checkpoint import load_model
    from rollout.agent import Agent
    from rollout.engine import Engine

    model = load_model(name, options.device)
    tools = options.build_tools(model.profile.tools if model.profile else ())
    agent = Agent(Engine(model, tools, options.engine), options.system_prompt)
    return agent.chat(rules=options.rules, sampling=options.sampling, seed=options.seed)


def _reply(conversation: Conversation, message: str) -> None:
    episode = conversation.send(message, lambda text: print(printable(text), end="", flush=True))
    print(flush=True)
    log.info(cost_line(episode.last_turn()))
