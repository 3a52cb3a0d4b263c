"""`Scheduler`, and the `Stream` of each request in it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any, Unpack

from logitkit.checks import check_bool, check_integer
from logitkit.decoding.continuation import Continuation
from logitkit.decoding.options import MAX_SAMPLES, GenerationOptions, Request, with_defaults
from logitkit.decoding.prompt import Prompt
from logitkit.decoding.reply import Delta, split_reply_options
from logitkit.decoding.request import PreparedRequest
from logitkit.decoding.result import Generation
from logitkit.decoding.sampling import settings_in_tokens
from logitkit.decoding.scheduling import Job, JobScheduler
from logitkit.decoding.speculation import Draft, DraftOptions
from logitkit.decoding.stops import Stop
from logitkit.engine import Engine, check_engine
from logitkit.sampler import Sampler
from logitkit.sampler.verification import Rule


class Stream(Iterator[str]):
    """One request. Iterating runs the model, and yields chunks that add up to the first text."""

    def __init__(self, scheduler: Scheduler, samples: list[Continuation]) -> None:
        self._scheduler, self._samples = scheduler, samples
        self._has_raised = False

    def __next__(self) -> str:
        while not (text := self._next_delta().text):
            pass
        return text

    def with_reasoning(self) -> Iterator[Delta]:
        """Read the stream as (reasoning, text) pairs instead, to show a thought as it is made."""
        return iter(self._next_delta, None)

    def read(self, sample: int = 0) -> Delta:
        """The (reasoning, text) that is final and not yet read. It does not run the model."""
        return self._samples[check_integer("sample", sample, 0, len(self._samples) - 1)].read()

    @property
    def finished(self) -> bool:
        """Whether all its samples have ended."""
        return all(each.done for each in reversed(self._samples))

    @property
    def error(self) -> Exception | None:
        """Why the request failed, if it did."""
        return next((each.error for each in self._samples if each.error), None)

    @property
    def generation(self) -> Generation:
        """The result so far. Until the stream ends, its finish reason is "interrupted"."""
        return self._samples[0].result()

    @property
    def generations(self) -> list[Generation]:
        """The same for each sample."""
        return [each.result() for each in self._samples]

    def _stop(self, error: Exception | None = None) -> None:
        for sample in self._samples:
            sample.stop(error)

    def _next_delta(self) -> Delta:
        deltas = self._samples[0].deltas
        try:
            while not (self.finished or deltas):
                self._scheduler.step()
        except BaseException as error:
            self._stop(error if isinstance(error, Exception) else None)
            self._has_raised = True
            raise
        if deltas:
            return deltas.popleft()
        if (failure := self.error) and not self._has_raised:
            self._has_raised = True
            raise failure
        raise StopIteration


class Scheduler:
    """Runs requests together, as they come. It needs the engine to itself while any is running.

    Any thread may call its methods. `max_prefill` bounds the tokens of each prompt in a step for
    which others wait. `reuse_prompt` is as for `generate`.
    """

    def __init__(
        self, engine: Engine, *, max_prefill: int | None = None, reuse_prompt: bool = False
    ) -> None:
        check_engine(engine)
        check_bool("reuse_prompt", reuse_prompt)
        if max_prefill is not None:
            max_prefill = check_integer("max_prefill", max_prefill, 1)
        self._jobs = JobScheduler(engine, reuse=reuse_prompt, prefill=max_prefill)
        self._streams: dict[Job, Stream] = {}
        self._lock, self._is_stepping = threading.RLock(), False

    @property
    def has_unfinished(self) -> bool:
        """Whether `step` has anything left to do or to report."""
        return self._jobs.has_unfinished

    @property
    def num_waiting(self) -> int:
        """How many samples are queued for room in the cache."""
        return len(self._jobs.waiting)

    def add(
        self,
        prompt: Prompt | Request,
        *,
        n: int | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Stream:
        """Queue a request with the options of `generate`. A bad one raises here."""
        prompt, merged = with_defaults(prompt, {"n": n, **options})
        stream = Stream(self, samples := make_samples(self._jobs.engine, prompt, **merged))
        self._streams.update(dict.fromkeys(samples, stream))
        for sample in to_submit(samples):
            self._jobs.submit(sample)
        return stream

    def step(self) -> list[Stream]:
        """Run one pass, and return the requests that gained tokens or finished in it.

        A request that fails has its `error` set, and the others go on. If `step` itself raises,
        as on Ctrl-C, the running requests have ended, and those in the queue are kept.
        """
        with self._lock:
            if self._is_stepping:
                raise RuntimeError("step was called from within a step, such as by a processor")
            self._is_stepping = True
            try:
                jobs = self._jobs.step()
            except BaseException:
                self._end_unqueued()
                raise
            finally:
                self._is_stepping = False
            streams = list(dict.fromkeys(filter(None, map(self._streams.get, jobs))))
            self._forget([each for each in streams if each.finished])
            return streams

    def abort(self, stream: Stream) -> None:
        """End a request as "interrupted". It keeps its text, and the next step frees its room."""
        if not isinstance(stream, Stream) or stream._scheduler is not self:
            raise ValueError("abort takes a stream that this scheduler's add has returned")
        stream._stop()

    def _end_unqueued(self) -> None:
        """Ctrl-C may have come while samples were on their way from the first one to the queue."""
        waiting = list(self._jobs.waiting)
        queued = {*waiting, *(each for job in waiting for each in getattr(job, "followers", ()))}
        for sample in self._streams.copy().keys() - queued:
            sample.stop()
        self._forget([each for each in set(self._streams.values()) if each.finished])

    def _forget(self, streams: list[Stream]) -> None:
        for stream in streams:
            for sample in stream._samples:
                self._streams.pop(sample, None)


def make_samples(
    engine: Engine,
    prompt: Prompt,
    /,
    *,
    n: int | None = None,
    max_tokens: int | None = None,
    stop: Stop = None,
    seed: int | None = None,
    explain: int | None = None,
    draft: Draft = None,
    draft_rule: Rule = "coupled",
    draft_length: int | None = None,
    **settings: Any,
) -> list[Continuation]:
    """The samples of one request, checked."""
    count = 1 if n is None else check_integer("n", n, 1, MAX_SAMPLES)
    reply, settings = split_reply_options(settings)
    request = PreparedRequest(engine, prompt, max_tokens, stop, settings.get("end_tokens"), reply)
    drafts = DraftOptions(draft, draft_rule, draft_length)
    drafts.check(settings | reply | {"explain": explain})
    if explain is not None:
        explain = check_integer("explain", explain, 1)
        if settings.get("processors"):
            raise ValueError("explain cannot be used with processors, which it would call twice")
    settings = settings_in_tokens(engine, request.sampler_settings(settings))
    samples = [first := Continuation(request, Sampler(seed, **settings), drafts, explain)]
    for index in range(1, count):
        own: dict[str, Any] = settings | {"sequence": index + (settings.get("sequence") or 0)}
        samples.append(Continuation(request, Sampler(first.sampler.seed, **own), drafts, explain))
    for sample in samples:
        sample.siblings = [] if sample.done else samples
    if draft is None:
        first.followers = samples[1:]
    return samples


def to_submit(samples: list[Continuation]) -> list[Continuation]:
    """Followers become jobs when they have drawn from the first sample's row."""
    return samples[:1] if samples[0].followers else samples
