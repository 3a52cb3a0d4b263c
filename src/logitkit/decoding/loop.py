"""The decoding loop: continuations of one prompt, advanced together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import perf_counter

from logitkit.decoding.drawing import draw
from logitkit.decoding.fusion import provenance_of
from logitkit.decoding.request import Request
from logitkit.decoding.result import FinishReason, Generation, Timings
from logitkit.engine import Feed, Grammar, clear_cache
from logitkit.kernels import Rows
from logitkit.sampler import Logprobs, Sampler


class Continuation:
    """One sequence in the making."""

    def __init__(self, request: Request, sampler: Sampler, grammar: Grammar | None = None) -> None:
        self.sampler = sampler
        self._grammar = grammar
        self.finish_reason: FinishReason | None = "length" if request.max_tokens == 0 else None
        self._request = request
        self._text = request.text_stream()
        self._steps: list[tuple[int, bytes, Logprobs | None]] = []
        self._provenance = provenance_of(request.engine)._replace(fallbacks=())
        sampler.reset(request.prompt)

    def draw(self, row: Rows) -> int:
        self._provenance = provenance_of(self._request.engine)
        return draw(self.sampler, row, self._grammar)

    def append(self, token: int) -> str:
        """Record a token, and return the text that it makes final."""
        piece = self._request.piece(token)
        self._steps.append((token, piece, self.sampler.logprobs))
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
            **self._provenance._asdict(),
        )


def decode(
    request: Request, continuations: Sequence[Continuation], timings: Timings
) -> Iterator[tuple[int, str]]:
    """Run continuation i in the engine's sequence i, and yield (i, text) as text becomes final."""
    engine = request.engine
    live = [i for i, each in enumerate(continuations) if each.finish_reason is None]
    if not live:
        return

    started = perf_counter()
    clear_cache(engine)
    first = engine.feed([Feed(live[0], request.prompt)])[0]
    for sequence in live[1:]:
        engine.fork(live[0], sequence)
    rows = [first] * len(live)
    timings.prompt += perf_counter() - started

    while True:
        started = perf_counter()
        version = engine.version
        tokens = {i: continuations[i].draw(row) for i, row in zip(live, rows, strict=True)}
        timings.sampling += perf_counter() - started

        for i, token in tokens.items():
            if chunk := continuations[i].append(token):
                yield i, chunk
        live = [i for i in live if continuations[i].finish_reason is None]
        if not live:
            return
        if engine.version != version:
            raise RuntimeError(
                "the engine was used for something else while this stream was paused: "
                "finish one stream before the next, or load an engine for each"
            )

        started = perf_counter()
        for ended in tokens.keys() - live:
            engine.truncate(ended, 0)  # The others may need its room.
        batch = engine.feed([Feed(i, (tokens[i],)) for i in live])
        rows = [batch[row] for row in range(len(live))]
        timings.decode += perf_counter() - started
