"""The decoding loop: continuations of one prompt, advanced together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from time import perf_counter

from logitkit.decoding.arrays import checked_token
from logitkit.decoding.cache import Cache
from logitkit.decoding.fusion import provenance_of
from logitkit.decoding.request import Request
from logitkit.decoding.result import FinishReason, Generation, Timings
from logitkit.decoding.sampling import sample_token
from logitkit.decoding.speculation import Speculation
from logitkit.engine import Engine, Grammar, Pipelined
from logitkit.kernels import Rows, on_device, to_host
from logitkit.sampler import Logprobs, Sampler, sample_batch


class Continuation:
    """One sequence in the making."""

    def __init__(self, request: Request, sampler: Sampler, grammar: Grammar | None = None) -> None:
        self.sampler = sampler
        self.speculation: Speculation | None = None
        self.context = list(request.prompt)
        self._grammar = grammar
        self._has_logprobs = "logprobs" in sampler.settings
        self.finish_reason: FinishReason | None = "length" if request.max_tokens == 0 else None
        self._request = request
        self._text = request.text_stream()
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

    def advance(self, tokens: Iterable[int], draft: Sequence[int]) -> list[str]:
        """Take tokens until one is not the draft's. Return the text now final."""
        self._provenance = provenance_of(self._request.engine)
        start, chunks = len(self.context), []
        for token, guess in zip(tokens, [*draft, None], strict=False):
            if chunk := self._append(token):
                chunks.append(chunk)
            if token != guess or self.finish_reason:
                break
        if self.speculation:
            self.speculation.advance(self.context[start:])
        return chunks

    def draws(self, rows: Rows, draft: Sequence[int]) -> Iterable[int]:
        if draft and self.speculation and self.speculation.by_ratio:
            return self.speculation.verify_by_ratio(rows)
        # Lazily, so that no sampler, grammar or processor sees what follows a miss.
        return (sample_token(self.sampler, rows[i], self._grammar) for i in range(len(draft) + 1))

    def _append(self, token: int) -> str:
        """Record a token, and return the text that it makes final."""
        piece = self._request.piece(token)
        self._steps.append((token, piece, self.sampler.logprobs))
        self.context.append(token)
        reason = self._request.finish_reason(token, len(self._steps))
        chunk = self._text.push(piece, last=reason is not None)
        self.finish_reason = "stop" if self._text.stopped else reason
        return chunk

    def result(self, timings: Timings) -> Generation:
        """Rebuilt from the steps, so that text and tokens agree wherever Ctrl-C struck."""
        data = b"".join(piece for _, piece, _ in self._steps)
        return Generation(
            text=self._request.text_stream().push(data, last=True),
            tokens=[token for token, _, _ in self._steps],
            finish_reason=self.finish_reason or "interrupted",
            seed=self.sampler.seed,
            prompt_tokens=list(self._request.prompt),
            timings=replace(timings),
            logprobs=[entry for _, _, entry in self._steps if entry is not None],
            drafting=self.speculation.drafting if self.speculation else None,
            **self._provenance._asdict(),
        )


def decode(
    request: Request, continuations: Sequence[Continuation], timings: Timings
) -> Iterator[tuple[int, str]]:
    """Run continuation i in the engine's sequence i, and yield (i, text) as text becomes final.

    Each round feeds every text's last token, and a lone one's draft, and draws from the rows.
    A `Pipelined` engine is shown the tokens before they are read, and so starts the next round.
    """
    if request.max_tokens == 0:
        return
    live = dict(enumerate(continuations))
    speculation = continuations[0].speculation
    with timings.adding_to("prompt"):
        cache = Cache(request.engine, request.prompt, reuse=request.reuse_prompt)

    def next_rows(first: bool) -> tuple[list[int], Rows]:
        with timings.adding_to("decode"):
            draft = speculation.propose(target_forgets=cache.forgets) if speculation else []
        if first and draft:
            with timings.adding_to("prompt"):
                cache.prefill()
        with timings.adding_to("prompt" if first and not draft else "decode"):
            texts = {0: request.prompt} if first else {i: each.context for i, each in live.items()}
            held, started = len(cache), perf_counter()
            batch = cache.feed(texts, draft)
            if speculation:
                speculation.time_target(len(cache) - held, perf_counter() - started)
            for sequence in range(1, len(live)) if first else ():
                cache.fork(sequence)
            return draft, batch

    first = True
    while live:
        draft, batch = next_rows(first)
        is_queued = on_device(batch)
        # The first token is not kept waiting while a pass is queued.
        if is_queued and not first and all(each.can_sample_in_batch for each in live.values()):
            draws = _draw_together(request.engine, live, batch, timings)
        else:
            draws = _draw_in_turn(live, batch, draft, shared=first)
        # A device is still busy with the prompt when the first draw begins.
        with timings.adding_to("prompt" if is_queued and first and not draft else "sampling"):
            chunks = [
                (i, chunk)
                for (i, each), tokens in zip(live.items(), draws, strict=True)
                for chunk in each.advance(tokens, draft)
            ]
        first = False
        with timings.adding_to("decode"):
            others_go_on = any(each.finish_reason is None for each in live.values())
            for i, each in list(live.items()):
                # The others may need the room of one that has ended.
                cache.keep(i, 0 if each.finish_reason and others_go_on else len(each.context) - 1)
                if each.finish_reason:
                    del live[i]
        yield from chunks


def _draw_in_turn(
    live: Mapping[int, Continuation], batch: Rows, draft: Sequence[int], *, shared: bool
) -> Iterator[Iterable[int]]:
    for row, each in enumerate(live.values()):
        yield each.draws(batch if shared or len(live) == 1 else batch[row : row + 1], draft)


def _draw_together(
    engine: Engine, live: Mapping[int, Continuation], batch: Rows, timings: Timings
) -> Iterator[Iterable[int]]:
    """One draw on the device for all texts, and one read."""
    with timings.adding_to("sampling"):
        device_tokens = sample_batch([each.sampler for each in live.values()], batch)
    with timings.adding_to("decode"):
        if isinstance(engine, Pipelined) and all(each.can_run_ahead for each in live.values()):
            tokens = engine.read_ahead(list(live), device_tokens)
        else:
            tokens = to_host(device_tokens).tolist()
    return ([checked_token(token)] for token in tokens)
