"""Reading an engine's rows."""

import numpy as np

import logitkit as lk


def logits(engine, *feeds):
    rows = engine.feed(feeds)
    return sum(
        weight * buffer[:, : engine.vocab_size]
        for weight, buffer in zip(rows.weights, rows.buffers, strict=True)
    )


def alone(engine, tokens, outputs=1):
    """The same rows from a sequence that is filled from nothing."""
    spare = engine.max_sequences - 1
    rows = logits(engine, lk.Feed(spare, tokens, outputs))
    engine.truncate(spare, 0)
    return rows


def assert_close(actual, expected, tolerance=1e-3):
    np.testing.assert_allclose(actual, expected, atol=tolerance)
