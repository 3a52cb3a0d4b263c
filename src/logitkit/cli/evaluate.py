"""`logitkit eval`."""

import argparse
import sys
from collections.abc import Sequence

from logitkit.extras import needs_extra

SUMMARY = "run lm-evaluation-harness, with its own arguments, on the model named logitkit"
_OTHER_COMMANDS = ("ls", "validate")


def configure(parser: argparse.ArgumentParser) -> None:
    """The harness reads all arguments, so `main` hands over before they are parsed."""


def run(arguments: Sequence[str]) -> None:
    with needs_extra("eval"):
        from lm_eval.__main__ import cli_evaluate

        import logitkit.integrations.lm_eval  # noqa: F401  # It registers the model.

    rest = list(arguments) or ["--help"]
    if rest[0] not in _OTHER_COMMANDS:  # A later --model takes the place of this one.
        rest = ["run", "--model", "logitkit", *(rest[1:] if rest[0] == "run" else rest)]
    original, sys.argv = sys.argv, ["logitkit eval", *rest]
    try:
        cli_evaluate()
    finally:
        sys.argv = original
