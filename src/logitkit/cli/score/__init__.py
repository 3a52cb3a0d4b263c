"""`logitkit score`."""

import argparse
import sys
from contextlib import ExitStack

from logitkit.checks import check_integer
from logitkit.cli import models
from logitkit.cli.flags import add_progress_flag
from logitkit.cli.inputs import STANDARD_INPUT
from logitkit.cli.score.job import Job, tell
from logitkit.cli.score.records import Record, is_json_lines, read_records
from logitkit.decoding.scoring.windows import CHUNKINGS, Windowing

SUMMARY = "measure how well a model predicts texts, or how close it is to another model"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument(
        "files",
        nargs="*",
        default=[STANDARD_INPUT],
        metavar="FILE",
        help="text or JSON Lines, in UTF-8; - or none reads standard input",
    )
    parser.add_argument(
        "--format",
        choices=["text", "jsonl"],
        help="how to read them (default: jsonl for *.jsonl and *.ndjson, else text)",
    )
    parser.add_argument("--field", metavar="KEY", help="a JSON line's text (default: text)")
    parser.add_argument("--context", metavar="TEXT", help="what comes before each text, unscored")

    group = parser.add_argument_group("comparison")
    group.add_argument(
        "--against",
        metavar="MODEL",
        help="a reference, loaded with the same options: report KL divergence and top-1 agreement",
    )
    group.add_argument("--against-file", metavar="FILE", help="the reference's own --file")
    group.add_argument(
        "--against-weight-type", metavar="TYPE", help="the reference's own --weight-type"
    )

    group = parser.add_argument_group("long texts")
    group.add_argument(
        "--window", type=int, metavar="N", help="tokens read together (default: the context)"
    )
    group.add_argument(
        "--stride", type=int, metavar="N", help="tokens from window to window (default: half)"
    )
    group.add_argument(
        "--chunking",
        choices=CHUNKINGS,
        default="sliding",
        help="llama.cpp scores as llama-perplexity does, in windows of --n-ctx or 512 "
        "(default: %(default)s)",
    )

    group = parser.add_argument_group("output")
    form = group.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a line of JSON for each text")
    form.add_argument("--color", action="store_true", help="show the text, coloured by surprise")
    group.add_argument("--tokens", action="store_true", help="list every token")
    group.add_argument(
        "--top", type=int, default=0, metavar="N", help="list every token, and the N best there"
    )
    group.add_argument("--total", action="store_true", help="print only the total of all texts")
    add_progress_flag(group)
    models.add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    with ExitStack() as resources:
        job: Job | None = None
        failures = 0
        complete = False
        try:
            for file in arguments.files:
                for record in read_records(file, arguments.format, arguments.field or "text"):
                    if isinstance(record, Record):
                        # Only now, so that a bad file is reported before a model is downloaded.
                        job = job or Job(arguments, resources)
                        job.add(record)
                    elif record:
                        failures += 1
                        tell(f"error: {record}", job)
                    elif job:
                        job.drain()
            if job:
                job.drain()
                failures += job.failures
            complete = not failures
        finally:
            if job:
                job.finish(complete=complete)
    if failures:
        sys.exit(1)


def _check(arguments: argparse.Namespace) -> None:
    """Mistakes that need no model are reported before one is downloaded."""
    check_integer("--top", arguments.top, 0)
    if arguments.window is not None or arguments.stride is not None:
        Windowing(arguments.chunking, arguments.window, arguments.stride, sys.maxsize)
    if arguments.context is not None and arguments.chunking == "llama.cpp":
        raise ValueError("llama.cpp's chunking takes no --context")
    if arguments.total and (arguments.tokens or arguments.top or arguments.color):
        raise ValueError("--total prints no single text, so it takes no --tokens, --top or --color")
    if arguments.against is None and (arguments.against_file or arguments.against_weight_type):
        raise ValueError("--against-file and --against-weight-type need --against")
    if arguments.files.count(STANDARD_INPUT) > 1:
        raise ValueError("standard input can be read only once")
    has_lines = any(is_json_lines(file, arguments.format) for file in arguments.files)
    if arguments.field is not None and not has_lines:
        raise ValueError("--field needs JSON Lines: add --format jsonl")
