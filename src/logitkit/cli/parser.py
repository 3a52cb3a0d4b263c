"""The command line's top level."""

import argparse
from typing import NoReturn

from logitkit.cli import generate


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="logitkit",
        description="Fast, reproducible kernels that turn LLM logits into tokens.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    generate.configure(
        commands.add_parser(
            "generate", help=generate.SUMMARY, description=generate.SUMMARY, allow_abbrev=False
        )
    )
    return parser
