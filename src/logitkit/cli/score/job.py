"""Scoring many records at a time, and printing them in their order."""

import argparse
from collections import deque
from contextlib import ExitStack, closing
from typing import Any

from logitkit.cli import models
from logitkit.cli.score import output
from logitkit.cli.score.figures import Summary, token_figures
from logitkit.cli.score.records import Record
from logitkit.cli.terminal import printable, progress_bar, say, write
from logitkit.decoding.scheduling import QUEUE_LENGTH
from logitkit.decoding.scoring import Score
from logitkit.decoding.scoring.job import ScoreJob
from logitkit.decoding.scoring.scorer import Scorer
from logitkit.decoding.scoring.tokenized import TextTokenizer
from logitkit.engine import Engine

_QUEUED_TOKENS = 2**18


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
        self._tokenizer = TextTokenizer(self._engine, {})
        self._pending: deque[tuple[Record, ScoreJob]] = deque()
        self._pending_tokens = self.failures = 0
        self._total = Summary()
        self._used_windows = windowing.whole_chunks
        self.bar = resources.enter_context(progress_bar("tokens", arguments.progress))

    def add(self, record: Record) -> None:
        """Queue a record, and score those before it until there is room for more."""
        text, context = record.text, self._arguments.context
        if record.context is not None:
            if context is not None:
                return self._fail(f'{record.place} has a "context", and --context gives another')
            context = record.context
        if record.line is None:
            # The newlines that end a file are no part of its text. llama-perplexity drops just one.
            whole_chunks = self._scorer.windowing.whole_chunks
            text = text.removesuffix("\n") if whole_chunks else text.rstrip("\n")
        try:
            tokenized = self._tokenizer.tokenize(text, context)
            job = self._scorer.job(tokenized, "the text")
        except (ValueError, TypeError) as error:
            return self._fail(f"{record.place}: {error}")

        self._used_windows |= tokenized.length > self._scorer.windowing.window
        self.bar.total = (self.bar.total or 0) + job.count
        self._pending.append((record, job))
        self._pending_tokens += tokenized.length
        self._scorer.submit(job)
        while len(self._pending) >= QUEUE_LENGTH or self._pending_tokens > _QUEUED_TOKENS:
            self._step()
        return None

    def drain(self) -> None:
        while self._pending:
            self._step()

    def _step(self) -> None:
        self.bar.set_description(printable(self._pending[0][0].place))
        self.bar.update(self._scorer.step())
        while self._pending and self._pending[0][1].done:
            self._print_first()

    def _print_first(self) -> None:
        record, job = self._pending.popleft()
        self._pending_tokens -= job.accumulator.tokenized.length
        if len((result := job.accumulator.result()).tokens):
            self._print(record, result, complete=len(result.tokens) == job.count)
        if job.error:
            self._fail(f"{record.place}: {job.error}")

    def _fail(self, message: str) -> None:
        self.failures += 1
        tell(f"error: {message}", self)

    def finish(self, *, complete: bool) -> None:
        self.bar.close()
        while self._pending:
            self._print_first()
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
