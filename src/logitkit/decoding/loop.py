"""The decoding loop: continuations of one prompt, advanced together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from time import perf_counter

from logitkit.decoding.arrays import checked_token
from logitkit.decoding.cache import Cache
from logitkit.decoding.continuation import Continuation
from logitkit.decoding.reply import Delta
from logitkit.decoding.request import Request
from logitkit.decoding.result import Timings
from logitkit.engine import Engine, Pipelined
from logitkit.kernels import Rows, on_device, to_host
from logitkit.sampler import sample_batch


def decode(
    request: Request, continuations: Sequence[Continuation], timings: Timings
) -> Iterator[tuple[int, Delta]]:
    """Run continuation i in the engine's sequence i, and yield (i, delta) as text becomes final.

    Each round feeds every text's new tokens, and a lone one's draft, and draws from the rows.
    A `Pipelined` engine is shown the tokens before they are read, and so starts the next round.
    """
    if request.max_tokens == 0:
        return
    live = dict(enumerate(continuations))
    with timings.adding_to("sampling"):
        deltas = [(i, delta) for i, each in live.items() for delta in each.fast_forward()]
    if continuations[0].finish_reason:  # The same tokens are forced in all texts.
        yield from ((i, delta) for i, delta in deltas if any(delta))
        return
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
            texts = {0: live[0].context} if first else {i: each.context for i, each in live.items()}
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
            deltas += [
                (i, delta)
                for (i, each), tokens in zip(live.items(), draws, strict=True)
                for delta in each.advance(tokens, draft)
            ]
        first = False
        with timings.adding_to("decode"):
            others_go_on = any(each.finish_reason is None for each in live.values())
            for i, each in list(live.items()):
                # The others may need the room of one that has ended.
                cache.keep(i, 0 if each.finish_reason and others_go_on else each.evaluated)
                if each.finish_reason:
                    del live[i]
        yield from ((i, delta) for i, delta in deltas if any(delta))
        deltas = []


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
