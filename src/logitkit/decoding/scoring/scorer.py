"""Many texts through one scheduler."""

from collections.abc import Iterable
from functools import cached_property
from typing import cast

from logitkit.checks import MAX_ITEMS, check_integer
from logitkit.decoding.fusion import engines_in, incompatibility
from logitkit.decoding.progress import Progress, reporting
from logitkit.decoding.scheduling import QUEUE_LENGTH, JobScheduler
from logitkit.decoding.scoring.accumulator import Accumulator
from logitkit.decoding.scoring.contexts import ContextJob
from logitkit.decoding.scoring.job import ScoreJob
from logitkit.decoding.scoring.reader import Reader
from logitkit.decoding.scoring.tokenized import TokenizedText
from logitkit.decoding.scoring.windows import Chunking, Window, Windowing
from logitkit.engine import Engine, check_engine


class Scorer:
    """Checks the options of scoring, makes each text's job, and runs those that are submitted."""

    def __init__(
        self,
        engine: Engine,
        top: int = 0,
        window: int | None = None,
        stride: int | None = None,
        chunking: Chunking = "sliding",
        against: Engine | None = None,
        rows: int | None = None,
    ) -> None:
        """`rows` bounds the share of a pass that one text takes."""
        self.engine = engine
        self._engines = engines = [engine] if against is None else [engine, against]
        for each in engines:
            check_engine(each)
        if against is engine:
            raise ValueError("against is the engine itself: load the model a second time")
        if against is not None and (both := engines_in(engine) & engines_in(against)):
            raise ValueError(
                f"a fusion cannot be compared with its own member {both.pop().name}, since they "
                "share a cache: load that model a second time"
            )
        if against is not None and (reason := incompatibility(engines)):
            raise ValueError(f"the models cannot be compared: {reason}")
        self._vocab_size = min(each.vocab_size for each in engines)
        self._top = check_integer("top", top, 0, self._vocab_size)
        longest = min(each.context_length for each in engines)
        self.windowing = Windowing(chunking, window, stride, longest)
        self._rows = min(rows or MAX_ITEMS, *(each.max_outputs for each in engines))
        self._slots = min(each.max_sequences for each in engines)
        self._open_context: ContextJob | None = None
        self._bos = engine.tokenize("")

    @cached_property
    def scheduler(self) -> JobScheduler:
        return JobScheduler(cast(Engine, Reader(self._engines)))

    def job(self, tokenized: TokenizedText, name: str) -> ScoreJob:
        """All that is wrong with the text shows here."""
        windows = list(self.windowing.windows(tokenized.length, len(tokenized.context)))
        self._check(tokenized, windows, name)
        return ScoreJob(self.accumulator(tokenized), windows, self._bos, self._rows)

    def job_without_windows(self, tokenized: TokenizedText) -> ScoreJob:
        """For a text that fits the context but for its last token, which is never evaluated."""
        whole = [Window(0, len(tokenized.context), tokenized.length)] if len(tokenized.text) else []
        return ScoreJob(self.accumulator(tokenized), whole, [], self._rows)

    def run(self, jobs: Iterable[ScoreJob], progress: Progress) -> None:
        # In this order, all texts that share a prefix follow each other.
        queue = sorted(jobs, key=lambda job: job.accumulator.tokenized.sort_key(), reverse=True)
        with reporting(progress, sum(job.count for job in queue), "tokens") as report:
            while queue or self.scheduler.has_unfinished:
                while queue and len(self.scheduler.waiting) < QUEUE_LENGTH:
                    self.submit(queue.pop())
                if scored := self.step():
                    report(scored)

    def submit(self, job: ScoreJob) -> None:
        """Texts in a row that have the same context share the row of its last token."""
        if not job.follows_whole_context:
            return self.scheduler.submit(job.start())
        last = self._open_context
        if not (last and last.width < self._slots and last.add(job)):
            self._open_context = ContextJob(job)
            self.scheduler.submit(self._open_context)
        return None

    def step(self) -> int:
        """Run one pass, and return the number of tokens that it scored."""
        self._open_context = None
        return sum(job.take_count() for job in self.scheduler.step() if isinstance(job, ScoreJob))

    def accumulator(self, tokenized: TokenizedText) -> Accumulator:
        return Accumulator(tokenized, self._engines, self._top, self.windowing)

    def _check(self, tokenized: TokenizedText, windows: list[Window], name: str) -> None:
        if not len(tokenized.text):
            raise ValueError(f"{name} is empty")
        highest = max(tokenized.text.max(), tokenized.context.max(initial=0))
        check_integer("a token id", highest, 0, self._vocab_size - 1)
        if windows:
            return
        if self.windowing.whole_chunks:
            raise ValueError(
                f"{name} has {tokenized.length} tokens, but llama.cpp's chunking scores only whole "
                f"windows of {self.windowing.window}"
            )
        if tokenized.length == 1:
            raise ValueError(
                f"{name} is one token, and the first token has no score, since nothing comes "
                "before it: give a longer text or a context"
            )
        raise ValueError(f"{name} is one token, which starts a window: use a smaller stride")
