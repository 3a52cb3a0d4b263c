"""`logitkit score`."""

import argparse
import sys
from contextlib import ExitStack, closing
from typing import Any

from logitkit.cli import models, score_output
from logitkit.cli.records import STANDARD_INPUT, Record, is_json_lines, read_records
from logitkit.cli.score_figures import Summary, token_figures
from logitkit.cli.terminal import printable, progress_bar, write
from logitkit.decoding.scoring import Score
from logitkit.decoding.scoring.scorer import Scorer
from logitkit.decoding.scoring.windows import CHUNKINGS, Windowing
from logitkit.engine import Engine, check_integer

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
    group.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a bar on standard error (default: if that is a terminal)",
    )
    models.add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    with ExitStack() as resources:
        job: _Job | None = None
        failures = 0
        complete = False
        try:
            for file in arguments.files:
                for record in read_records(file, arguments.format, arguments.field or "text"):
                    if isinstance(record, Record):
                        # Only now, so that a bad file is reported before a model is downloaded.
                        job = job or _Job(arguments, resources)
                        problem = job.score(record)
                    else:
                        problem = str(record)
                    if problem:
                        failures += 1
                        _tell(f"error: {problem}", job)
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


def _load_reference(arguments: argparse.Namespace) -> Engine:
    source = {"file": arguments.against_file, "weight_type": arguments.against_weight_type}
    if any(source.values()):
        arguments = argparse.Namespace(**vars(arguments) | source)
    return models.load_model(arguments, arguments.against)


def _tell(message: str, job: "_Job | None") -> None:
    if job:
        job.bar.clear()
    print(f"logitkit: {printable(message)}", file=sys.stderr)


class _Job:
    """The loaded models, and what has been printed so far."""

    def __init__(self, arguments: argparse.Namespace, resources: ExitStack) -> None:
        self._arguments = arguments
        self._engine = resources.enter_context(closing(models.load_engine(arguments)))
        self._settings: dict[str, Any] = {"model": self._engine.name}
        against = None
        if arguments.against is not None:
            against = _load_reference(arguments)
            self._settings["reference"] = resources.enter_context(closing(against)).name
        window = arguments.window
        if window is None and arguments.chunking == "llama.cpp":
            window = arguments.n_ctx
        self._scorer = Scorer(
            self._engine, arguments.top, window, arguments.stride, arguments.chunking, against
        )
        windowing = self._scorer.windowing
        self._settings |= {
            "chunking": arguments.chunking,
            "window": windowing.window,
            "stride": windowing.stride,
        }
        self._total = Summary()
        self._used_windows = windowing.whole_chunks
        self.bar = resources.enter_context(progress_bar("tokens", arguments.progress))

    def score(self, record: Record) -> str | None:
        """Print a record's score, or return why it has none. If the model fails, that raises."""
        text, context = record.text, self._arguments.context
        if record.context is not None:
            if context is not None:
                return f'{record.place} has a "context", and --context gives another'
            context = record.context
        if record.line is None:
            # The newlines that end a file are no part of its text. llama-perplexity drops just one.
            whole_chunks = self._scorer.windowing.whole_chunks
            text = text.removesuffix("\n") if whole_chunks else text.rstrip("\n")
        try:
            (sheet,) = self._scorer.prepare([text], context)
        except (ValueError, TypeError) as error:
            return f"{record.place}: {error}"

        self._used_windows |= sheet.passage.length > self._scorer.windowing.window
        count = self._scorer.count(sheet.passage)
        self.bar.total = (self.bar.total or 0) + count
        self.bar.set_description(printable(record.place))
        try:
            for done in self._scorer.fill(sheet):
                self.bar.update(done)
        finally:
            result = sheet.result()
            if len(result.tokens):
                self._print(record, result, complete=len(result.tokens) == count)
        return None

    def finish(self, *, complete: bool) -> None:
        self.bar.close()
        arguments, total = self._arguments, self._total
        if not total.texts:
            return
        if not arguments.json:
            if arguments.total or total.texts > 1:
                name = "total" if complete else "total (incomplete)"
                score_output.write_row(total.figures(), name, heading=arguments.total)
            if self._used_windows:
                write("window {window}, stride {stride}, {chunking}\n".format(**self._settings))
        elif arguments.total:
            head = {"text_count": total.texts, "complete": complete}
            score_output.write_json(head | total.figures() | self._settings, None)
        sys.stdout.flush()

    def _print(self, record: Record, result: Score, *, complete: bool) -> None:
        arguments = self._arguments
        self._total.add(result)
        for reason in result.fallbacks:
            _tell(f"{record.place}: {reason}", self)
        if arguments.total:
            return
        own = Summary()
        own.add(result)
        tokens = token_figures(result, self._engine) if arguments.tokens or arguments.top else None
        self.bar.clear()
        if arguments.json:
            head = {"file": record.file, "line": record.line, "id": record.id, "complete": complete}
            score_output.write_json(head | own.figures() | self._settings, tokens)
        else:
            detailed = arguments.color or tokens is not None
            if detailed and self._total.texts > 1:
                write("\n")
            if arguments.color:
                score_output.write_colored(result, self._engine)
            if tokens is not None:
                score_output.write_tokens(tokens)
            name = record.place if record.id is None else f"{record.place} ({record.id})"
            name += "" if complete else " (incomplete)"
            score_output.write_row(own.figures(), name, heading=detailed or self._total.texts == 1)
        sys.stdout.flush()
