"""One choice of a reply: its job, and what that has produced since it was last asked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from logitkit.decoding.beam.search import Search
from logitkit.decoding.continuation import Continuation
from logitkit.decoding.reply import ToolCall
from logitkit.decoding.scoring import Score
from logitkit.engine import Engine
from logitkit.integrations.openai_logprobs import (
    LogprobsBuilder,
    Report,
    TokenLogprobs,
    make_report,
    placed_in,
)
from logitkit.server.errors import ApiError

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and OpenAI writes this.


@dataclass
class Update:
    """What is new in a choice. It is a chunk of a stream, and all of them add up to the reply."""

    index: int
    reasoning: str = ""
    text: str = ""
    logprobs: list[TokenLogprobs] | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str | None = None
    token_count: int = 0

    def add(self, later: Update) -> None:
        self.reasoning += later.reasoning
        self.text += later.text
        if later.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
        self.tool_calls, self.finish_reason = later.tool_calls, later.finish_reason


class SampledChoice:
    """It reads a job that another thread advances: each of the job's lists only grows."""

    def __init__(self, index: int, job: Continuation, offset: int, *, lists_end: bool) -> None:
        """`offset` is the length of the text before it."""
        self._index, self._job, self._lists_end = index, job, lists_end
        self._builder = LogprobsBuilder(job.request.engine, offset)
        self._has_logprobs = "logprobs" in job.sampler.settings
        self._read, self._has_ended = 0, False

    def updates(self) -> list[Update]:
        job, is_done = self._job, self._job.done  # First, so that nothing comes after it.
        delta = job.read()
        if self._has_ended or not (any(delta) or is_done):
            return []
        steps, self._has_ended = job.steps[self._read :], is_done
        self._read += len(steps)
        update = Update(self._index, delta.reasoning, delta.text, token_count=len(steps))
        if self._has_logprobs:
            update.logprobs = entries = []
            for token, _, found, _ in steps:
                if found and (self._lists_end or not job.request.is_stop_token(token)):
                    report = _report(token, found.logprob, found.top_ids, found.top_logprobs)
                    piece = job.request.engine.token_bytes(token, special=True)
                    entries.append(self._builder.entry(piece, report))
            if is_done and entries:
                entries[-1] = self._builder.finish(entries[-1])
        if is_done:
            result = job.result()
            update.tool_calls = result.tool_calls
            update.finish_reason = _finish_reason(result.finish_reason, result.tool_calls)
        return [update]


class BeamChoices:
    """The hypotheses of one search, which are all known only at its end."""

    def __init__(self, indices: range, job: Search) -> None:
        self._indices, self._job, self._has_ended = indices, job, False

    def updates(self) -> list[Update]:
        if self._has_ended or not self._job.done:
            return []
        self._has_ended, found = True, self._job.hypotheses()
        if len(found) < len(self._indices) and not self._job.error:
            raise ApiError(
                f"n is {len(self._indices)}, but only {len(found)} texts were found", "n"
            )
        return [
            Update(
                index,
                each.reasoning or "",
                each.text,
                tool_calls=each.tool_calls,
                finish_reason=_finish_reason(each.finish_reason, each.tool_calls),
                token_count=len(each.tokens),
            )
            for index, each in zip(self._indices, found, strict=False)
        ]


def echoed_logprobs(
    engine: Engine, text: str, tokens: Sequence[int], score: Score | None, added: int
) -> list[TokenLogprobs]:
    """The prompt's entries, without the `added` tokens before its text. The first has no values."""
    reports: list[Report | None] = [None] * len(tokens)
    if score is not None:
        columns = (score.tokens, -score.nll, score.top_ids, score.top_logprobs)
        reports[1:] = map(_report, *(column.tolist() for column in columns))
    builder = LogprobsBuilder(engine)
    entries = [
        builder.entry(
            engine.token_bytes(tokens[at], special=True), reports[at] if at > added else None
        )
        for at in range(added, len(tokens))
    ]
    return list(placed_in(text, entries))


def _report(token: int, logprob: float, ids: Sequence[int], values: Sequence[float]) -> Report:
    return make_report(token, max(logprob, _IMPOSSIBLE), ids, values)


def _finish_reason(reason: str, calls: Sequence[ToolCall]) -> str:
    return "length" if reason in ("length", "context") else "tool_calls" if calls else "stop"
