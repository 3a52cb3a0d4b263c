"""Scoring records in turn, and printing each."""

import argparse
from contextlib import ExitStack, closing
from typing import Any

from logitkit.cli import models
from logitkit.cli.score import output
from logitkit.cli.score.figures import Summary, token_figures
from logitkit.cli.score.records import Record
from logitkit.cli.terminal import printable, progress_bar, say, write
from logitkit.decoding.scoring import Score
from logitkit.decoding.scoring.scorer import Scorer
from logitkit.engine import Engine


def _load_reference(arguments: argparse.Namespace) -> Engine:
    source = {"file": arguments.against_file, "weight_type": arguments.against_weight_type}
    if any(source.values()):
        arguments = argparse.Namespace(**vars(arguments) | source)
    return models.load_model(arguments, arguments.against)


def tell(message: str, job: "Job | None") -> None:
    if job:
        job.bar.clear()
    say(message)


class Job:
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
            (accumulator,) = self._scorer.prepare([text], context)
        except (ValueError, TypeError) as error:
            return f"{record.place}: {error}"

        self._used_windows |= accumulator.tokenized.length > self._scorer.windowing.window
        count = self._scorer.count(accumulator.tokenized)
        self.bar.total = (self.bar.total or 0) + count
        self.bar.set_description(printable(record.place))
        try:
            for done in self._scorer.fill(accumulator):
                self.bar.update(done)
        finally:
            result = accumulator.result()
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
                output.write_row(total.figures(), name, heading=arguments.total)
            if self._used_windows:
                write("window {window}, stride {stride}, {chunking}\n".format(**self._settings))
        elif arguments.total:
            head = {"text_count": total.texts, "complete": complete}
            output.write_json(head | total.figures() | self._settings, None)
        write("", flush=True)

    def _print(self, record: Record, result: Score, *, complete: bool) -> None:
        arguments = self._arguments
        self._total.add(result)
        for reason in result.fallbacks:
            tell(f"{record.place}: {reason}", self)
        if arguments.total:
            return
        own = Summary()
        own.add(result)
        tokens = token_figures(result, self._engine) if arguments.tokens or arguments.top else None
        self.bar.clear()
        if arguments.json:
            head = {"file": record.file, "line": record.line, "id": record.id, "complete": complete}
            output.write_json(head | own.figures() | self._settings, tokens)
        else:
            detailed = arguments.color or tokens is not None
            if detailed and self._total.texts > 1:
                write("\n")
            if arguments.color:
                output.write_colored(result, self._engine)
            if tokens is not None:
                output.write_tokens(tokens)
            name = record.place if record.id is None else f"{record.place} ({record.id})"
            name += "" if complete else " (incomplete)"
            output.write_row(own.figures(), name, heading=detailed or self._total.texts == 1)
        write("", flush=True)
