"""This is the `hybridlink serve` command."""

import argparse
import os
import socket

from hybridlink.config.flags import parse_with
from hybridlink.errors import InputError
from hybridlink.utils.console import log
from hybridlink.utils.installation import install_command
from rollout.server.options import ServeOptions
from rollout.teams.roster import TeamOptions

KEY_VARIABLE = "HYBRIDLINK_API_KEY"


def serve(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Serve OpenAI's chat completions and responses. Any address but loopback needs a key in HYBRIDLINK_API_KEY."""
    parser.add_argument("--model", required=True, help="folder or Hub id")
    args, options = parse_with(ServeOptions, parser, argv, hidden=TeamOptions.model_fields)
    from rollout.loading import open_engine, open_tools
    from tools.environments.environments import open_environments

    try:
        import uvicorn

        from rollout.server.app import Server, is_loopback
    except ModuleNotFoundError as error:
        raise InputError(f"serving needs {error.name}; run `{install_command('server')}`") from None

    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    if not (key or is_loopback(options.host)):
        raise InputError(f"--host {options.host} can be reached from other machines, so set {KEY_VARIABLE}")
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"--host {options.host} --port {options.port}: {error.strerror}") from None
    with listener:
        environments = open_environments(options)
        engine = open_engine(args.model, options)
        tools = open_tools(engine.model, options, environments)
        app = Server(engine, tools, options, args.model, key, environments).app()
        host = f"[{options.host}]" if family == socket.AF_INET6 else options.host
        log.info("Serving %s at http://%s:%d/v1", args.model, host, listener.getsockname()[1])
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=10)).run([listener])
