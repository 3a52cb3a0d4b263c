"""The `logitkit` command."""

import os
import sys
from collections.abc import Sequence

_FAILED = 1
_INTERRUPTED = 130  # 128 + SIGINT
_PIPE_CLOSED = 141  # 128 + SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    try:
        # Imported here, so that Ctrl-C during the imports ends quietly too.
        from logitkit.cli.parser import build_parser

        arguments = build_parser().parse_args(argv)
        try:
            arguments.run(arguments)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return _PIPE_CLOSED
    except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
        words = " ".join([str(error), *getattr(error, "__notes__", ())]).split()
        message = " ".join(words) or type(error).__name__
        print(f"logitkit: error: {message}", file=sys.stderr)
        return _FAILED
    return 0


def _discard_output() -> None:
    """Python flushes standard output at exit, and would report the closed pipe once more."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
