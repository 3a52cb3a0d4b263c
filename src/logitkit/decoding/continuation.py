"""One text of the decoding loop: its sampler, its grammar and its tokens so far."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from logitkit.decoding.arrays import read_token
from logitkit.decoding.fusion import provenance_of
from logitkit.decoding.reply import Delta
from logitkit.decoding.reply.answer import FinishReason
from logitkit.decoding.request import Request
from logitkit.decoding.result import Generation, Timings
from logitkit.decoding.speculation import Speculation
from logitkit.kernels import Rows
from logitkit.sampler import Logprobs, Sampler
from logitkit.sampler.settings import SETTINGS


class Continuation:
    """One sequence in the making."""

    def __init__(self, request: Request, sampler: Sampler) -> None:
        self.sampler = sampler
        self.speculation: Speculation | None = None
        self.context = list(request.prompt)
        self.evaluated = 0
        """How many of the context's tokens the last pass has read."""
        self._grammar = request.reply.grammar()
        settings = sampler.settings
        self._has_logprobs = "logprobs" in settings
        self._draws_forced_tokens = any(SETTINGS[name].needs_row for name in settings)
        self._bias = settings.get("logit_bias", {})
        self.finish_reason: FinishReason | None = "length" if request.max_tokens == 0 else None
        self._request = request
        self._parser = request.reply.parser()
        self._steps: list[tuple[int, bytes, Logprobs | None]] = []
        self._provenance = provenance_of(request.engine)._replace(fallbacks=())
        sampler.reset(request.prompt)

    @property
    def can_sample_in_batch(self) -> bool:
        """Whether its sampler alone decides each token."""
        return self.speculation is None and self._grammar is None

    @property
    def can_run_ahead(self) -> bool:
        """No pass follows the last token, and reading logprobs would wait for one."""
        is_last = len(self._steps) + 1 == self._request.token_limit
        return not is_last and not self._has_logprobs

    def advance(self, tokens: Iterable[int], draft: Sequence[int]) -> list[Delta]:
        """Take tokens until one is not the draft's, and then those that are forced."""
        self._provenance = provenance_of(self._request.engine)
        start, deltas = len(self.context), []
        for token, guess in zip(tokens, [*draft, None], strict=False):
            deltas.append(self._append(token))
            if token != guess or self.finish_reason:
                break
        self.evaluated = len(self.context) - 1
        if self.speculation:
            self.speculation.advance(self.context[start:])
        return deltas + self.fast_forward()

    def fast_forward(self) -> list[Delta]:
        """Take the forced tokens. The next pass reads them together with the last one drawn."""
        start, deltas = len(self.context), []
        while not self.finish_reason and (token := self._take_forced_token()) is not None:
            deltas.append(self._append(token))
        if self.speculation and deltas:
            self.speculation.skip(self.context[start:])
        return deltas

    def draws(self, rows: Rows, draft: Sequence[int]) -> Iterable[int]:
        if draft and self.speculation and self.speculation.by_ratio:
            return self.speculation.verify_by_ratio(rows)
        # Lazily, so that no sampler, grammar or processor sees what follows a miss.
        return (self._draw(rows[i]) for i in range(len(draft) + 1))

    def _draw(self, row: Rows) -> int:
        if self._grammar is None:
            return read_token(self.sampler.sample(row))
        forced = self._take_forced_token()
        return self._grammar.sample(self.sampler, row) if forced is None else forced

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

    def _append(self, token: int) -> Delta:
        """Record a token, and return what it makes final."""
        piece = self._request.reply.piece(token)
        self._steps.append((token, piece, self.sampler.logprobs))
        self.context.append(token)
        reason = self._request.finish_reason(token, len(self._steps))
        if reason in ("length", "context") and self._grammar and self._grammar.is_finished:
            reason = "end"  # Only the end token is missing, which adds no text.
        delta = self._parser.push(piece, last=reason is not None)
        self.finish_reason = "stop" if self._parser.stopped else reason
        return delta

    def result(self, timings: Timings) -> Generation:
        """Rebuilt from the steps, so that text and tokens agree wherever Ctrl-C struck."""
        return Generation(
            **self._request.reply.read((piece for _, piece, _ in self._steps), self.sampler.seed),
            tokens=[token for token, _, _ in self._steps],
            finish_reason=self.finish_reason or "interrupted",
            seed=self.sampler.seed,
            prompt_tokens=list(self._request.prompt),
            timings=replace(timings),
            logprobs=[entry for _, _, entry in self._steps if entry is not None],
            drafting=self.speculation.drafting if self.speculation else None,
            **self._provenance._asdict(),
        )
