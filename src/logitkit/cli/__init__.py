"""The `logitkit` command."""

import os
import sys
from collections.abc import Sequence

_FAILED = 1
_INTERRUPTED = 130  # 128 + SIGINT
_PIPE_CLOSED = 141  # 128 + SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    if sys.stderr is None:  # Else its descriptor would go to the next file that is opened.
        sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    try:
        # Imported here, so that Ctrl-C during the imports ends quietly too.
        from logitkit.cli import evaluate
        from logitkit.cli.parser import build_parser
        from logitkit.cli.terminal import write

        argv = sys.argv[1:] if argv is None else argv
        if argv and argv[0] == "eval":
            evaluate.run(argv[1:])
            return 0
        arguments = build_parser().parse_args(argv)
        if sys.stdout is None and arguments.writes_output:
            raise OSError("cannot write to standard output: it is closed")
        try:
            arguments.run(arguments)
        finally:
            if arguments.writes_output:
                write("", flush=True)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        return _PIPE_CLOSED
    except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
        words = " ".join([str(error), *getattr(error, "__notes__", ())]).split()
        message = " ".join(words) or type(error).__name__
        print(f"logitkit: error: {message}", file=sys.stderr)
        return _FAILED
    return 0
