"""`hybridlink serve`"""

import argparse
import os
import socket

from pydantic import Field, NonNegativeInt, PositiveInt

from hybridlink.config.flags import parse_with
from hybridlink.errors import InputError
from hybridlink.utils.console import log
from hybridlink.utils.installation import install_command
from rollout.options import BackendOptions, Generation
from rollout.teams.roster import TeamOptions

KEY_VARIABLE = "HYBRIDLINK_API_KEY"


class ServeOptions(Generation, BackendOptions):
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key in HYBRIDLINK_API_KEY."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    max_requests: PositiveInt = 256
    """Requests that may run or wait at once. More are refused."""
    max_body: PositiveInt = 1 << 20
    """Bytes in a request."""
    conversations: NonNegativeInt = 64
    """Conversations whose latent memory is kept between turns."""
    stored_responses: NonNegativeInt = 1024
    """Responses that `previous_response_id` can name."""
    answer_tags: bool = True
    """Leave the `<answer>` tags in a reply's content. A request's `answer_tags` wins."""


def serve(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Serve OpenAI's chat completions and responses. Any address but loopback needs a key in HYBRIDLINK_API_KEY."""
    parser.add_argument("--model", required=True, help="folder or Hub id")
    args, options = parse_with(ServeOptions, parser, argv, hidden=TeamOptions.model_fields)
    if options.team:
        parser.error("a --team answers single questions; use `hybridlink ask`")
    from rollout.loading import load_engine

    try:
        import uvicorn

        from rollout.server.app import Server, is_loopback
        from rollout.server.responses import Store
        from rollout.server.service import Service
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
        engine = load_engine(args.model, options)
        service = Service(engine, options, options.max_requests, options.conversations, options.answer_tags)
        app = Server(service, args.model, key, options.max_body, Store(options.stored_responses)).app()
        host = f"[{options.host}]" if family == socket.AF_INET6 else options.host
        log.info("Serving %s at http://%s:%d/v1", args.model, host, listener.getsockname()[1])
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=10)).run([listener])
