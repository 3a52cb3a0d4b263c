"""Continuous batching: each step admits the jobs that fit, and runs one pass for all of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any, NamedTuple, cast

from logitkit.decoding.scheduling.jobs import Job, Reducer, TokenSequence
from logitkit.decoding.scheduling.prefix_cache import PrefixCache
from logitkit.engine import (
    LONGEST_DRAFT,
    MAX_SEQUENCES,
    MAX_SLOT_LENGTH,
    Engine,
    Feed,
    fallbacks_of,
)
from logitkit.kernels import Rows, on_device
from logitkit.sampler import BatchSampler

QUEUE_LENGTH = MAX_SEQUENCES
"""With so many jobs waiting, no step runs short of work."""
DEFAULT_PREFILL = 512
# Admission leaves this share of the cache for each sequence to grow into. Most texts end long
# before their limit, so reserving all of it would keep the batch small.
_HEADROOM = 1 / 64


class _Pass(NamedTuple):
    ready: dict[Reducer | None, list[Job]]
    """The jobs that get their rows."""
    prefilling: list[Job]
    feeds: list[Feed]


class JobScheduler:
    """Jobs wait, run and finish in the order of their arrival. No choice depends on a clock."""

    def __init__(self, engine: Engine, *, reuse: bool = False, prefill: int | None = None) -> None:
        """`reuse` keeps what the last scheduler left.

        `prefill` bounds the tokens of each prompt in a pass for which a job waits to decode.
        """
        self.engine = engine
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._reuse, self._prefill = reuse, prefill
        self._cache: PrefixCache | None = None
        self._drafters: dict[Engine, JobScheduler] = {}
        self._suspects: list[Job] = []
        self._batch_sampler: BatchSampler | None = None
        self.ready: list[Job] = []
        """The jobs that have rows in the current pass."""

    @property
    def has_unfinished(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def forgets(self) -> bool:
        return self._cache is not None and self._cache.forgets

    def drafter(self, engine: Engine) -> JobScheduler:
        """The scheduler of a draft model. Its jobs run to their end before each pass."""
        if engine not in self._drafters:
            self._drafters[engine] = JobScheduler(engine, reuse=self._reuse)
        return self._drafters[engine]

    def batch_sampler(self, rows: Rows) -> BatchSampler:
        """It has a slot for each of the engine's sequences, on the device of its rows."""
        engine = self.engine
        if own := getattr(engine, "batch_sampler", None):
            return cast(BatchSampler, own)
        if self._batch_sampler is None:
            self._batch_sampler = BatchSampler(
                engine.max_sequences,
                vocab_size=engine.vocab_size,
                max_length=min(engine.context_length, MAX_SLOT_LENGTH),
                device=rows.buffers[0].device if on_device(rows) else None,
                max_logprobs=None,
            )
        return self._batch_sampler

    def submit(self, job: Job) -> None:
        """Any thread may call it."""
        self.waiting.append(job)

    def clear_if_idle(self) -> None:
        """The next job then gets the logits that it would from a new scheduler."""
        if not self.has_unfinished:
            self._cache, self._drafters = None, {}

    def drain(self) -> None:
        while self.has_unfinished:
            self.step()

    def step(self) -> list[Job]:
        """Run one pass, and return the jobs that got rows or ended.

        A job's own failure ends that job alone. If the step raises, all running jobs have ended.
        """
        try:
            return self._step()
        except BaseException as error:
            for job in self.running:  # Ctrl-C may have come between a draw and its record.
                job.stop(error if isinstance(error, Exception) else None)
            self.running, self._suspects, self._cache, self._drafters = [], [], None, {}
            raise

    def _step(self) -> list[Job]:
        changed: list[Job] = []
        while self.waiting and self.waiting[0].done:
            changed.append(self.waiting.popleft())
        if not self.has_unfinished:
            return changed
        cache = self._open_cache()
        changed += self._retire(cache)
        changed += self._admit(cache)
        started = perf_counter()
        self._draft()
        batch = self._schedule(cache)
        while cache.free_cells < sum(len(feed.tokens) for feed in batch.feeds):
            if not cache.evict():
                if len(self.running) == 1:
                    break  # Whether it fits alone is for the engine to say.
                self._preempt(cache)
                batch = self._schedule(cache)
        if batch.feeds:
            changed += self._run(cache, batch, started)
        return list(dict.fromkeys(changed + self._retire(cache)))

    def _open_cache(self) -> PrefixCache:
        cache = self._cache
        is_idle = all(job.done for job in self.running)
        if cache and cache.is_stale and not is_idle:
            raise RuntimeError(
                f"{self.engine.name} was used for something else while its requests were paused: "
                "finish them first, give all work to one Scheduler, or load an engine for each use"
            )
        # A fusion gives the members that failed another try once its cache is empty.
        starts_over = fallbacks_of(self.engine) and is_idle
        if cache is None or cache.is_stale or starts_over:
            for job in self.running:
                job.sequences = []
            cache = self._cache = PrefixCache(self.engine, reuse=self._reuse and not starts_over)
        return cache

    def _retire(self, cache: PrefixCache) -> list[Job]:
        done = [job for job in self.running if job.done]
        for job in done:
            self.running.remove(job)
            for sequence in job.sequences:
                cache.free(sequence, keep=True)
        return done

    def _admit(self, cache: PrefixCache) -> list[Job]:
        """Also finds slots for sequences that lack one. Returns jobs that ended while waiting."""
        sequences = [sequence for job in self.running for sequence in job.sequences]
        for sequence in sequences:
            sequence.pause = None
        for sequence in sequences:
            if sequence.slot is None:
                cache.allocate(sequence)
        ended = []
        while self.waiting:
            if (job := self.waiting[0]).done:
                ended.append(self.waiting.popleft())
            elif self.running and not self._fits(cache, job):
                break
            else:
                self.running.append(self.waiting.popleft())
                for sequence in job.sequences:
                    cache.allocate(sequence)
        return ended

    def _fits(self, cache: PrefixCache, new: Job) -> bool:
        jobs = [*self.running, new]
        if fallbacks_of(self.engine) or sum(job.width for job in jobs) > cache.usable_slots:
            return False
        cells = cache.cells_in_use() - sum(map(cache.shared_with_running, new.sequences))
        headroom = int(cache.size * _HEADROOM)
        for job in jobs:
            cells += job.width * (min(job.remaining, headroom) + cache.own_prompt_length)
            for sequence in job.sequences:
                cells += len(sequence.tokens) - max(sequence.computed, sequence.shared)
        return cells <= cache.size

    def _draft(self) -> None:
        for job in self.running:
            job.propose(self)
        for drafter in self._drafters.values():
            try:
                drafter.drain()
            except Exception as error:  # Only the texts that it drafts for fail.
                while drafter.waiting:
                    drafter.waiting.pop().stop(error)

    def _preempt(self, cache: PrefixCache) -> None:
        """The youngest job goes back to the queue, and evaluates its tokens again later."""
        self.waiting.appendleft(job := self.running.pop())
        for sequence in job.sequences:
            cache.free(sequence, keep=True)
            sequence.shared, sequence.pause = 0, None

    def _schedule(self, cache: PrefixCache) -> _Pass:
        """Prompts are cut into chunks, and go after the jobs that decode, so none stalls those."""
        jobs = [job for job in self.running if not job.done]
        self._suspects = [job for job in self._suspects if job in jobs]
        jobs.sort(key=_is_decoding, reverse=True)
        batch, chunks = _Pass({}, [], []), list[Feed]()
        rows = self.engine.max_outputs
        tokens = chunk = max(rows, DEFAULT_PREFILL)
        if self._prefill and any(map(_is_decoding, jobs[:1])):
            chunk = self._prefill
        for job in self._suspects[:1] or jobs:
            stops = [_next_stop(sequence, cache) for sequence in job.sequences]
            prefill = sum(sequence.prefill for sequence in job.sequences)
            outputs = sum(sequence.outputs for sequence in job.sequences)
            fits = prefill <= min(tokens, chunk) and outputs <= rows
            if fits and all(stop is None for stop in stops):
                batch.ready.setdefault(job.reducer, []).append(job)
                tokens, rows = tokens - prefill, rows - outputs
                continue
            for sequence, stop in zip(job.sequences, stops, strict=True):
                count = min(sequence.prefill, tokens, chunk)
                end = sequence.computed + count
                end = end if stop is None else min(end, stop)
                # A fusion takes its prompt to end at the first token that has a row.
                outputs = int(bool(cache.own_prompt_length) and end == sequence.prompt_length)
                if end > sequence.computed and outputs <= rows:
                    chunks.append(_feed(sequence, end, outputs))
                    tokens, rows = tokens - len(chunks[-1].tokens), rows - outputs
                    batch.prefilling.append(job)
        for group in batch.ready.values():
            sequences = (sequence for job in group for sequence in job.sequences)
            batch.feeds.extend(_feed(each, len(each.tokens), each.outputs) for each in sequences)
        batch.feeds.extend(chunks)
        if batch.ready or not batch.feeds:  # A suspect stays alone until it reaches its rows.
            del self._suspects[:1]
        return batch

    def _run(self, cache: PrefixCache, batch: _Pass, started: float) -> list[Job]:
        ready = self.ready = [job for group in batch.ready.values() for job in group]
        jobs = list(dict.fromkeys(ready + batch.prefilling))
        try:
            rows = cache.feed(batch.feeds)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].stop(error)
            else:
                self._suspects = jobs  # Each gets a pass of its own, to find the cause.
            return []
        evaluated, followers = perf_counter(), list[Job]()
        for job, result in zip(ready, list(self._reduce(batch, rows)), strict=True):
            followers += self._advance(cache, job, result)
        self.waiting.extendleft(reversed(followers))
        model, sampling = evaluated - started, perf_counter() - evaluated
        for job in jobs + followers:
            job.record(model, sampling, len(jobs))
        return ready + followers

    def _reduce(self, batch: _Pass, rows: Any) -> Iterator[Any]:
        start = 0
        for reducer, jobs in batch.ready.items():
            counts = (sum(each.outputs for each in job.sequences) for job in jobs)
            bounds = list(accumulate(counts, initial=start))
            if reducer:
                yield from reducer(self, jobs, rows[start : bounds[-1]])
            else:
                yield from (rows[low:high] for low, high in pairwise(bounds))
            start = bounds[-1]

    def _advance(self, cache: PrefixCache, job: Job, result: Any) -> Iterable[Job]:
        before, followers = job.sequences, None
        try:
            followers = None if job.done else job.advance(result)
        except Exception as error:
            job.stop(error)
        for sequence in before:
            if sequence in job.sequences:
                cache.trim(sequence)
            else:
                cache.free(sequence, keep=False)
        return followers or ()


def _is_decoding(job: Job) -> bool:
    """A few tokens may have been forced."""
    return all(each.computed and each.prefill <= LONGEST_DRAFT for each in job.sequences)


def _next_stop(sequence: TokenSequence, cache: PrefixCache) -> int | None:
    """The length at which this pass must leave the sequence, if that is before its rows."""
    if sequence.slot is None:
        return 0
    if sequence.prefill == 0:
        return None
    stops = [sequence.pause, sequence.checkpoint]
    if cache.own_prompt_length and sequence.prompt_length <= sequence.computed + sequence.prefill:
        stops.append(sequence.prompt_length)
    return min((stop for stop in stops if stop and stop > sequence.computed), default=None)


def _feed(sequence: TokenSequence, end: int, outputs: int) -> Feed:
    assert sequence.slot is not None
    return Feed(sequence.slot, sequence.tokens[sequence.computed : end], outputs)
