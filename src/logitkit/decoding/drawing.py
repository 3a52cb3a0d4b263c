"""One draw for all the texts of a pass that need nothing but their row."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from logitkit.decoding.scheduling import JobScheduler
from logitkit.engine import MAX_SLOT_LENGTH, Captured, Pipelined
from logitkit.kernels import Rows, on_device, to_host
from logitkit.sampler import sample_batch

if TYPE_CHECKING:
    from logitkit.decoding.continuation import Continuation


def draw_together(
    scheduler: JobScheduler, texts: Sequence[Continuation], rows: Rows
) -> Sequence[Rows | int]:
    """A text that gets its row back draws alone, and so says why it cannot."""
    is_queued, engine = on_device(rows), scheduler.engine
    if len(texts) == 1 and not is_queued:
        return [rows]
    slots = [slot for each in texts if (slot := each.sequences[0].slot) is not None]
    # A Sampler keeps its own report, and reading that would wait for the next pass.
    is_plain = not any(
        each.has_logprobs or len(each.sequences[0].tokens) >= MAX_SLOT_LENGTH for each in texts
    )
    # No pass follows a last token, and one that is queued expires the rows of other jobs.
    goes_on = is_queued and is_plain and texts == scheduler.ready
    goes_on = goes_on and any(each.remaining > 1 for each in texts)
    for each in texts:
        each.is_on_device = is_queued
    alone = (rows[i : i + 1] for i in range(len(texts)))
    try:
        batch, width = scheduler.batch_sampler(rows), rows.shape[-1]
        for slot, each in zip(slots, texts, strict=True) if is_plain else ():
            batch._hold(slot, each.sampler, width)
    except Exception:
        return list(alone)
    if goes_on and isinstance(engine, Captured) and (tokens := engine.draw_ahead(slots, rows)):
        return tokens
    try:
        if is_plain:
            drawn = batch.sample(rows, slots)
        else:
            drawn = sample_batch([each.sampler for each in texts], rows, errors="mark")
    except Exception:
        return list(alone)
    if not is_queued:
        return [token if token >= 0 else rows[i : i + 1] for i, token in enumerate(drawn.tolist())]
    if goes_on and isinstance(engine, Pipelined):
        with suppress(Exception):  # The next feed meets the same error, and finds whose it is.
            return engine.read_ahead(slots, drawn)
    return list(to_host(drawn).tolist())
