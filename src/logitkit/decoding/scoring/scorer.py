"""Many texts through one scheduler."""

from collections.abc import Iterable
from functools import cached_property
from typing import cast

from logitkit.checks import MAX_ITEMS, check_integer
from logitkit.decoding.fusion import engines_in, incompatibility
from logitkit.decoding.progress import Progress, reporting
from logitkit.decoding.scheduling import QUEUE_LENGTH, JobScheduler
from logitkit.decoding.scoring.accumulator import Accumulator
from logitkit.decoding.scoring.job import ScoreJob
from logitkit.decoding.scoring.reader import Reader
from logitkit.decoding.scoring.shared import job_for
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
        self._group: list[ScoreJob] = []
        self._group_key: object = None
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
        queue = sorted(jobs, key=_sort_key, reverse=True)
        with reporting(progress, sum(job.count for job in queue), "tokens") as report:
            while queue or self.scheduler.has_unfinished:
                while queue and len(self.scheduler.waiting) < QUEUE_LENGTH:
                    self.submit(queue.pop())
                if scored := self.step():
                    report(scored)

    def submit(self, job: ScoreJob) -> None:
        """Texts in a row that have the same unscored start share the rows of all that is alike."""
        start = job.accumulator.tokenized.cut(0, job.unscored) if job.is_one_window else None
        key = start, len(job.accumulator.tokenized.context)
        if start is None or key != self._group_key:
            self._submit_group()
        self._group_key = key
        self._group.append(job)

    def step(self) -> int:
        """Run one pass, and return the number of tokens that it scored."""
        self._submit_group()
        return sum(job.take_count() for job in self.scheduler.step() if isinstance(job, ScoreJob))

    def _submit_group(self) -> None:
        if group := sorted(self._group, key=_sort_key):
            position = group[0].unscored - len(group[0].accumulator.tokenized.context)
            self.scheduler.submit(job_for(group, position, self._slots))
        self._group = []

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


def _sort_key(job: ScoreJob) -> tuple[bytes, ...]:
    """In this order, all that share a context, or the start of one or of a text, come in a row."""
    tokenized = job.accumulator.tokenized
    return tuple(each.astype(">u4").tobytes() for each in (tokenized.context, tokenized.text))
