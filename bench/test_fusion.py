"""Merging and sampling in one pass, and whole fused steps."""

import itertools

import peers
import pytest
from rows import CAUSAL_MODEL
from workbench import WIDTHS, fresh_rows, wide_goals

import logitkit as lk


@pytest.mark.parametrize("width", WIDTHS)
def test_3_rows_with_top_p(race, width):
    (rows, refreshes), steps = fresh_rows(3, width), itertools.count()
    merged = lk.Rows.merged(rows, [0.5, 0.3, 0.2])
    contenders = {
        "logitkit": lambda: lk.sample(merged, top_p=0.95, seed=1, step=next(steps)),
        "read": peers.plain_read(*rows),
    }
    race(contenders, refreshes, wide_goals(width, {"read": 1 / 1.5}))


def test_fused_step(race):
    """The goal is at most 1.03 times the members' own steps, each with its own draw."""
    engines = [
        lk.load(name, n_ctx=256) for name in (CAUSAL_MODEL, CAUSAL_MODEL.replace("135", "360"))
    ]
    fused, sampler = lk.fuse(engines), lk.Sampler(1, top_p=0.95)

    def step(*stepping):
        def run():
            for engine in stepping:
                engine.truncate(0, 0)
                sampler.sample(engine.feed([lk.Feed(0, [504])]))

        return run

    race(
        {"logitkit": step(fused), "members": step(*engines)}, goals={"members": 1 / 1.03}, repeat=5
    )
