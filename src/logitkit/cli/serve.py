"""`logitkit serve`."""

import argparse
import ipaddress
import os
import socket
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from logitkit.checks import check_integer
from logitkit.cli import drafts, models, sampling
from logitkit.cli.terminal import say
from logitkit.decoding.generation import check_shared_options
from logitkit.decoding.sampling import LLAMA_CPP_DEFAULTS, check_settings
from logitkit.engine import Engine
from logitkit.extras import needs_extra

SUMMARY = "serve a model to many clients at once, with OpenAI's API"
_SHOWN_DEFAULTS = {"penalty_window": 64, "penalize_prompt": False, "dry_window": 64}
# llama-cpp-python's server reads these. Whoever sets one expects other replies.
_FOREIGN_VARIABLES = ("CONFIG_FILE", "CHAT_FORMAT", "DRAFT_MODEL", "LORA_PATH")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, writes_output=False, beams=None)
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
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="HOST",
        help="also answer to this Host header, such as a proxy's (repeatable)",
    )
    parser.add_argument(
        "--no-api-key", action="store_true", help="listen beyond loopback without API_KEY"
    )
    parser.add_argument(
        "--max-queue",
        type=int,
        default=1024,
        metavar="N",
        help="choices in progress, past which a request gets status 429 (default: %(default)s)",
    )
    parser.add_argument(
        "--max-prefill",
        type=int,
        default=128,
        metavar="N",
        help="tokens of one prompt in a step, while others wait for a token (default: %(default)s)",
    )
    parser.add_argument("--fuse", action="store_true", help="serve all --model as one fusion")
    group = parser.add_argument_group("sampling", "the defaults of every request")
    shown = LLAMA_CPP_DEFAULTS | _SHOWN_DEFAULTS
    sampling.add_flags(group, shown, without=("logprobs", "final_logprobs"))
    drafts.add_flags(parser)
    models.add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    # Mistakes that need no model are reported before one is downloaded.
    settings = sampling.given_settings(arguments)
    check_settings(None, {"preset": "llama.cpp"} | settings)
    drafts.check_flags(arguments, settings)
    check_integer("--max-queue", arguments.max_queue, 1)
    check_integer("--max-prefill", arguments.max_prefill, 1)
    for name in filter(os.environ.get, _FOREIGN_VARIABLES):
        raise ValueError(f"unset {name}: this server takes its models and options from flags alone")
    port, key = check_integer("--port", arguments.port, 0, 65535), os.environ.get("API_KEY")
    family, address = _resolve(arguments.host, port)
    hosts = _allowed_hosts(address[0], arguments, has_key=bool(key))
    loaders = {name: partial(_load, own, settings) for name, own in _split(arguments).items()}
    with needs_extra("server"):
        from logitkit.server.app import Access, serve
        from logitkit.server.models import Models

    with (
        _listen(family, address) as listener,
        closing(Models(loaders, arguments.max_prefill)) as served,
    ):
        say(f"serving at {_url(listener)}")
        serve(served, Access(key, hosts, arguments.allow_origin), arguments.max_queue, listener)


def _split(arguments: argparse.Namespace) -> dict[str, argparse.Namespace]:
    """The flags of each model that is served, by its name."""
    names = models.names(arguments)
    if arguments.fuse:
        if len(names) == 1:
            raise ValueError("--fuse needs more than one --model")
        return {" + ".join(dict.fromkeys(names)): arguments}
    if arguments.weights or arguments.fusion_mode or arguments.fallback:
        raise ValueError("--weights, --fusion-mode and --fallback need --fuse")
    engines = [models.engine_at(arguments, place) for place in range(len(names))]
    if len(set(names)) < len(names):
        raise ValueError("a --model is given twice, and a request could reach only one")
    return {
        name: argparse.Namespace(**vars(arguments) | {"model": [name], "engine": [engine]})
        for name, engine in zip(names, engines, strict=True)
    }


def _load(
    arguments: argparse.Namespace, settings: dict[str, Any], resources: ExitStack
) -> tuple[Engine, dict[str, Any]]:
    engine = resources.enter_context(closing(models.load_engine(arguments)))
    options = settings | drafts.load_options(arguments, engine, resources)
    check_shared_options(engine, {"preset": "llama.cpp"} | options)
    return engine, options


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    if not host:
        raise ValueError("--host is empty")  # That would listen on every address.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return family, socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
    except OSError as error:
        raise OSError(f"cannot listen on {host}: {error.strerror}") from error


def _allowed_hosts(address: str, arguments: argparse.Namespace, *, has_key: bool) -> list[str]:
    """On loopback, a foreign Host header means a web page whose name now points at this machine."""
    for host in arguments.allow_host:
        if "*" in host.removeprefix("*.") and host != "*":
            raise ValueError(f"--allow-host takes a name, *.name or *, got {host!r}")
    if ipaddress.ip_address(address).is_loopback:
        own = (f"[{host}]" if ":" in host else host for host in (address, arguments.host))
        return ["localhost", "127.0.0.1", "[::1]", *own, *arguments.allow_host]
    if not (has_key or arguments.no_api_key):
        raise ValueError(
            f"anyone who can reach {arguments.host} could use this server: set the environment "
            "variable API_KEY, or give --no-api-key"
        )
    return list(arguments.allow_host or ["*"])


def _listen(family: socket.AddressFamily, address: tuple[Any, ...]) -> socket.socket:
    try:
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise OSError(
            f"cannot listen on {address[0]}, port {address[1]}: {error.strerror}"
        ) from error


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
