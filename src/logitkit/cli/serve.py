"""`logitkit serve`."""

import argparse
import socket

from logitkit.checks import check_integer
from logitkit.cli import models, sampling
from logitkit.cli.terminal import say
from logitkit.decoding.sampling import check_settings
from logitkit.extras import needs_extra
from logitkit.integrations.llama_cpp.arguments import FIXED_SETTINGS, PER_CALL

SUMMARY = "run llama-cpp-python's OpenAI-compatible server, with logitkit as its sampler"
_SERVER_DEFAULTS = {
    "temperature_last": True,
    "penalty_window": 64,
    "penalize_prompt": False,
    "dry_window": 64,
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, writes_output=False)
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)"
    )
    parser.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages from ORIGIN call the server (repeatable)",
    )
    group = parser.add_argument_group("sampling", "for every request; the rest comes with each")
    sampling.add_flags(group, _SERVER_DEFAULTS, without={*PER_CALL, *FIXED_SETTINGS})
    models.add_flags(parser, fusion=False)


def run(arguments: argparse.Namespace) -> None:
    # Mistakes that need no model are reported before one is downloaded.
    settings = sampling.given_settings(arguments)
    check_settings(None, settings | {"preset": "llama.cpp"})
    with needs_extra("server"):
        from logitkit.integrations.llama_cpp import server

    with _listen(arguments.host, check_integer("--port", arguments.port, 0, 65535)) as listener:
        options = models.load_options(arguments)
        served = [server.describe_model(name, **options) for name in models.names(arguments)]
        server.serve(
            served,
            settings,
            listener,
            arguments.allow_origin,
            on_ready=lambda: say(f"serving at {_url(listener)}"),
        )


def _listen(host: str, port: int) -> socket.socket:
    if not host:
        raise ValueError("--host is empty")  # That would listen on every address.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
