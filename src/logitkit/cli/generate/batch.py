"""`logitkit generate --input`."""

import argparse
import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from logitkit.cli.flags import add_progress_flag
from logitkit.cli.generate.output import as_fields
from logitkit.cli.generate.prompts import as_request
from logitkit.cli.generate.results_file import ResultsFile
from logitkit.cli.inputs import STANDARD_INPUT, name_of, open_input, read_json_lines
from logitkit.cli.replies import check_complete
from logitkit.cli.terminal import progress_bar, say, to_json, write
from logitkit.decoding.fusion import engines_in
from logitkit.decoding.generation import check_shared_options, run_all
from logitkit.decoding.options import Request, with_defaults
from logitkit.decoding.streams import Scheduler, Stream
from logitkit.engine import Engine

# A run may be taken up again with other values for these.
_FREE_FLAGS = {
    *("input", "output", "progress", "json", "run", "cache_dir", "device"),
    *("cuda_graphs", "compile"),
    *("n_ctx", "n_batch", "n_threads", "n_gpu_layers", "max_sequences"),
}


class _Line(NamedTuple):
    head: dict[str, Any]
    options: Mapping[str, Any]


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("many prompts")
    group.add_argument(
        "--input", metavar="FILE", help="JSON Lines with a prompt on each; - is standard input"
    )
    group.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="append a line for each result, and skip the prompts that already have one there",
    )
    group.add_argument("--field", metavar="KEY", help="the prompt's key; other keys are ignored")
    add_progress_flag(group)


def check_flags(arguments: argparse.Namespace) -> None:
    if (arguments.input is None) == (arguments.prompt is None):
        arguments.usage_error("give a prompt or --input, and not both")
    others = ("output", "field", "progress") if arguments.input is None else ("beams",)
    for name in (name for name in others if getattr(arguments, name) is not None):
        relation = "needs" if arguments.input is None else "does not apply to"
        raise ValueError(f"--{name} {relation} --input")
    if arguments.input is not None and arguments.stats:
        raise ValueError("--stats does not apply to --input, whose results hold the same figures")


class Batch:
    """Making one opens the files, so that a mistake in them shows before a model is loaded."""

    def __init__(self, arguments: argparse.Namespace, resources: ExitStack) -> None:
        self._arguments, self._name = arguments, name_of(arguments.input)
        self._source = resources.enter_context(open_input(arguments.input))
        self._results = None
        if (output := arguments.output) is not None:
            if output.exists() and not output.is_file():
                raise ValueError(f"--output must be a file, and {output} is not")
            is_file = arguments.input != STANDARD_INPUT
            if is_file and output.exists() and output.samefile(arguments.input):
                raise ValueError("--output is the file of --input")
            self._results = resources.enter_context(closing(ResultsFile(output)))
        self._failures = 0

    def run(self, engine: Engine, options: dict[str, Any]) -> None:
        check_shared_options(engine, options)
        run = self._describe_run(engine, options)
        if self._results and self._results.count:
            self._results.check_run(run)
            say(f"{self._results.count} results are already in {self._arguments.output}")
            self._failures = self._results.failures
        with progress_bar("prompts", self._arguments.progress) as self._bar:
            for line, outcome in run_all(
                Scheduler(engine), self._requests(run, options), options, {}
            ):
                self._write(line, outcome, engine)
        if self._failures:
            say(f'error: {self._failures} of the lines failed, and their results have an "error"')
            sys.exit(1)

    def _describe_run(self, engine: Engine, options: Mapping[str, Any]) -> str:
        """A digest of all that decides the results, but for the lines."""
        flags = {
            name: value
            for name, value in sorted(vars(self._arguments).items())
            if not (name in _FREE_FLAGS or value is None or value is False or callable(value))
        }
        weights = sorted(map(_weights_mark, engines_in(engine)))
        return _digest([flags, sorted({**options, "draft": None}.items()), weights])[:8]

    def _requests(
        self, run: str, options: Mapping[str, Any]
    ) -> Iterator[tuple[_Line, Request] | None]:
        for item in read_json_lines(self._source, self._name):
            if item is None:
                yield None
                continue
            number, value = item
            digest = _digest(None if isinstance(value, ValueError) else value)
            if self._results and self._results.has(number, digest):
                continue
            name = value.get("id") if isinstance(value, dict) else None
            head = {"line": number, "id": name, "request": f"{run}-{digest}"}
            if isinstance(value, ValueError):
                self._emit(head, str(value), is_placed=True)
                continue
            try:
                request = as_request(value, self._arguments)
            except (ValueError, TypeError) as error:
                self._emit(head, str(error))
            else:
                yield _Line(head, with_defaults(request, options)[1]), request

    def _write(self, line: _Line, outcome: Stream | Exception, engine: Engine) -> None:
        if isinstance(outcome, Exception):
            return self._emit(line.head, _message(outcome))
        results, error = outcome.generations, outcome.error
        try:
            check_complete([each.finish_reason for each in results], line.options)
        except ValueError as incomplete:
            error = error or incomplete
        samples = [as_fields(each, engine) for each in results]
        fields = samples[0] if line.options.get("n") is None else {"samples": samples}
        return self._emit(line.head | fields, _message(error) if error else None)

    def _emit(self, record: dict[str, Any], error: str | None, *, is_placed: bool = False) -> None:
        record = record | {"error": error}
        if self._results:
            self._results.append(record)
        else:
            self._bar.clear()
            write(to_json(record) + "\n", flush=True)
        if error:
            self._failures += 1
            self._bar.clear()
            place = "" if is_placed else f"{self._name}, line {record['line']}: "
            say(f"error: {place}{error}")
        self._bar.update()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


def _weights_mark(engine: Engine) -> tuple[int, str]:
    """The end of a file holds weights. Unlike its times, they survive a move to another machine."""
    if (path := getattr(engine, "path", None)) is None:
        return engine.size, ""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2**20, 0))
        return engine.size, hashlib.file_digest(file, "sha256").hexdigest()


def _message(error: Exception) -> str:
    return str(error) or type(error).__name__
