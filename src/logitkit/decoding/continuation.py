"""The job that generates one text: its sampler, its grammar and its tokens so far."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from logitkit.decoding.arrays import checked_token, read_token
from logitkit.decoding.drawing import draw_together
from logitkit.decoding.fusion import engines_in, provenance_of
from logitkit.decoding.reply import Delta
from logitkit.decoding.reply.answer import FinishReason
from logitkit.decoding.request import PreparedRequest
from logitkit.decoding.result import Generation, Timings
from logitkit.decoding.scheduling import Job, JobScheduler, Reducer, TokenSequence
from logitkit.decoding.speculation import DraftOptions, Speculation
from logitkit.engine import why_eager_of
from logitkit.kernels import Rows, on_device
from logitkit.sampler import Explanation, Logprobs, Sampler
from logitkit.sampler.settings import SETTINGS


class Continuation(Job):
    """One sample of a request. If it fails, so do its `siblings`, the other samples."""

    def __init__(
        self, request: PreparedRequest, sampler: Sampler, drafts: DraftOptions, explain: int | None
    ) -> None:
        self.request, self.sampler, self._explain = request, sampler, explain
        self._explanations: dict[int, Explanation] = {}
        self.siblings: list[Continuation] = []
        self.followers: list[Continuation] = []
        """Samples that draw their first token from this one's row, and only then are jobs."""
        self.deltas: deque[Delta] = deque()
        self.steps: list[tuple[int, bytes, Logprobs | None, list[int] | None]] = []
        self.finish_reason: FinishReason | None = None
        self._sequence = TokenSequence(list(request.prompt), len(request.prompt))
        self.sequences = [self._sequence]
        self._speculation = None
        if drafts.source is not None:
            self._speculation = Speculation(drafts, request, sampler, self._sequence)
        self._grammar = request.reply.grammar()
        settings = sampler.settings
        self.has_logprobs = "logprobs" in settings
        self._is_plain = not (
            self._grammar or self._speculation or explain or "processors" in settings
        )
        self._draws_forced_tokens = any(SETTINGS[name].needs_row for name in settings)
        self._bias = settings.get("logit_bias", {})
        self._parser = request.reply.parser()
        self._provenance = provenance_of(request.engine)._replace(fallbacks=())
        self._timings, self._draws, self.is_on_device = Timings(), 0, False
        sampler.reset(request.prompt)
        if request.max_tokens == 0:
            self._finish("length")
        self._fast_forward()

    @property
    def remaining(self) -> int:
        return self.request.token_limit - len(self.steps)

    @property
    def reducer(self) -> Reducer | None:
        return draw_together if self._is_plain and not self.followers else None

    def propose(self, scheduler: JobScheduler) -> None:
        if self._speculation:
            self._speculation.propose(scheduler)

    def advance(self, rows: Rows | int) -> list[Continuation]:
        """Take tokens until one is not the draft's, and then those that are forced."""
        now, sequence = provenance_of(self.request.engine), self._sequence
        fallbacks = tuple(dict.fromkeys(self._provenance.fallbacks + now.fallbacks))
        self._provenance = now._replace(fallbacks=fallbacks)
        if not self._draws:
            self.is_on_device |= on_device(rows)
        self._draws += 1
        start = len(sequence.tokens) - sequence.outputs + 1
        draft = sequence.tokens[start:]
        del sequence.tokens[start:]
        sequence.outputs = 1
        try:
            for token, guess in zip(self._drawn(rows, draft), [*draft, None], strict=False):
                self._append(token)
                if token != guess or self.done:
                    break
        finally:
            sequence.computed = min(sequence.computed, max(len(sequence.tokens) - 1, start))
        if self._speculation:
            self._speculation.advance(sequence.tokens[start:])
        self._fast_forward()
        followers, self.followers = self.followers, []
        for follower in followers:
            try:
                follower.advance(rows)
            except Exception as error:
                follower.stop(error)
        return followers

    def record(self, model: float, sampling: float, batch_size: int) -> None:
        timings = self._timings
        if self._draws > 1:
            timings.decode += model
            timings.sampling += sampling
        elif self.is_on_device:  # It is still busy with the prompt when the first draw begins.
            timings.prompt += model + sampling
        else:
            timings.prompt += model
            timings.sampling += sampling
        if self._speculation and batch_size == 1:
            self._speculation.record(model)

    def stop(self, error: Exception | None = None) -> None:
        for each in (self, *self.siblings):
            if not each.done:
                each.error = error
                each._finish("error" if error else "interrupted")

    def read(self) -> Delta:
        """All that has become final since the last read. Another thread may be adding more."""
        deltas = [self.deltas.popleft() for _ in range(len(self.deltas))]
        return Delta("".join(d.reasoning for d in deltas), "".join(d.text for d in deltas))

    def result(self) -> Generation:
        """Rebuilt from the steps, so that text and tokens agree wherever Ctrl-C struck."""
        reason, steps = self.finish_reason, list(self.steps)
        return Generation(
            **self.request.reply.read((piece for _, piece, _, _ in steps), self.sampler.seed),
            tokens=[token for token, *_ in steps],
            finish_reason=reason or "interrupted",
            seed=self.sampler.seed,
            prompt_tokens=list(self.request.prompt),
            timings=replace(self._timings),
            logprobs=[entry for _, _, entry, _ in steps if entry is not None],
            support=[ids for *_, ids in steps if ids is not None],
            explanations=list(
                map(self._explanations.get, range(len(steps) if self._explain else 0))
            ),
            drafting=self._speculation.drafting if self._speculation else None,
            error=self.error,
            why_eager=next(filter(None, map(why_eager_of, engines_in(self.request.engine))), None),
            **self._provenance._asdict(),
        )

    def _drawn(self, rows: Rows | int, draft: Sequence[int]) -> Iterable[int]:
        if isinstance(rows, int):
            return [checked_token(rows)]
        if self._speculation:
            self._speculation.check_drafter()
            if draft and self._speculation.by_ratio:
                return self._speculation.verify_by_ratio(rows)
        # Lazily, so that no sampler, grammar or processor sees what follows a miss.
        return (self._draw(rows[i]) for i in range(len(draft) + 1))

    def _draw(self, row: Rows) -> int:
        grammar = self._grammar
        if (forced := self._take_forced_token()) is not None:
            return forced
        if self._explain:
            self._explanations[len(self.steps)] = self.sampler.explain(
                row,
                self.request.engine,
                top=self._explain,
                mask=grammar.bitmask() if grammar else None,
            )
        return (
            grammar.sample(self.sampler, row) if grammar else read_token(self.sampler.sample(row))
        )

    def _fast_forward(self) -> None:
        """Take the forced tokens. The next pass reads them together with the last one drawn."""
        start = len(tokens := self._sequence.tokens)
        while not self.done and (token := self._take_forced_token()) is not None:
            self._append(token)
        if self._speculation and len(tokens) > start:
            self._speculation.skip(tokens[start:])

    def _take_forced_token(self) -> int | None:
        """It enters the history and the step count, as if it had been drawn."""
        if self._grammar is None or self._draws_forced_tokens:
            return None
        token = self._grammar.forced_token()
        if token is None or self._bias.get(token) == -math.inf:
            return None
        self._grammar.accept(token)
        self.sampler.accept(token)
        return token

    def _append(self, token: int) -> None:
        piece = self.request.reply.piece(token)
        self.steps.append((token, piece, self.sampler.logprobs, self.sampler.support))
        self._sequence.tokens.append(token)
        reason = self.request.finish_reason(token, len(self.steps))
        if reason in ("length", "context") and self._grammar and self._grammar.is_finished:
            reason = "end"  # Only the end token is missing, which adds no text.
        if any(delta := self._parser.push(piece, last=reason is not None)):
            self.deltas.append(delta)
        if reason := "stop" if self._parser.stopped else reason:
            self._finish(reason)

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason, self.done = reason, True
        self.siblings = []  # A cycle would keep a dropped engine's memory until a collection.
