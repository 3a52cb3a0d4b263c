"""The command line's top level."""

import argparse
import re
from typing import NoReturn

import logitkit
from logitkit.cli import chat, evaluate, gate, generate, score, serve
from logitkit.sampler.hints import hint
from logitkit.sampler.settings import SETTINGS

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "score": score,
    "eval": evaluate,
    "gate": gate,
    "serve": serve,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: --([\w-]+)", message):
            name = unknown[1].replace("-", "_")
            message += hint(name, SETTINGS).replace("_", "-").replace("mean ", "mean --")
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="logitkit",
        description="Fast, reproducible kernels that turn LLM logits into tokens.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"logitkit {logitkit.__version__}")
    parser.set_defaults(writes_output=True)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        summary = command.SUMMARY
        command.configure(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    return parser
