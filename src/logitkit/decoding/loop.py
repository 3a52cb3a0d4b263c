"""The decoding loop: continuations of one prompt, advanced together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from time import perf_counter

from logitkit.decoding.cache import Cache
from logitkit.decoding.drawing import draw
from logitkit.decoding.fusion import provenance_of
from logitkit.decoding.request import Request
from logitkit.decoding.result import FinishReason, Generation, Timings
from logitkit.decoding.speculation import Speculation
from logitkit.engine import Grammar
from logitkit.kernels import Rows
from logitkit.sampler import Logprobs, Sampler


class Continuation:
    """One sequence in the making."""

    def __init__(self, request: Request, sampler: Sampler, grammar: Grammar | None = None) -> None:
        self.sampler = sampler
        self.speculation: Speculation | None = None
        self.context = list(request.prompt)
        self._grammar = grammar
        self.finish_reason: FinishReason | None = "length" if request.max_tokens == 0 else None
        self._request = request
        self._text = request.text_stream()
        self._steps: list[tuple[int, bytes, Logprobs | None]] = []
        self._provenance = provenance_of(request.engine)._replace(fallbacks=())
        sampler.reset(request.prompt)

    def advance(self, rows: Rows, draft: Sequence[int]) -> list[str]:
        """Take a token from each row until one is not the draft's. Return the text now final."""
        self._provenance = provenance_of(self._request.engine)
        start, chunks = len(self.context), []
        for token, guess in zip(self._draws(rows, draft), [*draft, None], strict=False):
            if chunk := self._append(token):
                chunks.append(chunk)
            if token != guess or self.finish_reason:
                break
        if self.speculation:
            self.speculation.settle(self.context[start:])
        return chunks

    def _draws(self, rows: Rows, draft: Sequence[int]) -> Iterable[int]:
        if draft and self.speculation and self.speculation.by_ratio:
            return self.speculation.verify_by_ratio(rows)
        # Lazily, so that no sampler, grammar or processor sees what follows a miss.
        return (draw(self.sampler, rows[i], self._grammar) for i in range(len(draft) + 1))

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
    """
    if request.max_tokens == 0:
        return
    live = dict(enumerate(continuations))
    speculation = continuations[0].speculation
    with timings.adding_to("prompt"):
        cache = Cache(request.engine, request.prompt, reuse=request.reuse_prompt)

    def next_rows(first: bool) -> tuple[list[int], list[Rows]]:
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
            if len(live) == 1:
                return draft, [batch]
            for sequence in range(1, len(live)) if first else ():
                cache.fork(sequence)
            return draft, [batch[:1] if first else batch[i : i + 1] for i in range(len(live))]

    first = True
    while live:
        draft, rows = next_rows(first)
        first = False
        with timings.adding_to("sampling"):
            chunks = [
                (i, chunk)
                for (i, each), own in zip(live.items(), rows, strict=True)
                for chunk in each.advance(own, draft)
            ]
        with timings.adding_to("decode"):
            others_go_on = any(each.finish_reason is None for each in live.values())
            for i, each in list(live.items()):
                # The others may need the room of one that has ended.
                cache.keep(i, 0 if each.finish_reason and others_go_on else len(each.context) - 1)
                if each.finish_reason:
                    del live[i]
        yield from chunks
