"""Threads that share a Sampler or Rows get an error or a valid token."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from stress.racing import race, tolerating

import logitkit as lk

pytestmark = pytest.mark.usefixtures("restless")

WIDTH = 2**14  # Enough for a call to release the GIL.
ROWS = np.random.default_rng(0).normal(size=(3, WIDTH)).astype(np.float32)
STATEFUL = {"repetition_penalty": 1.3, "dry_multiplier": 1.0, "mirostat": 2}


def unless_in_use(*functions):
    return [tolerating(function, RuntimeError, "in use") for function in functions]


def even(ids):
    return (np.arange(WIDTH) if ids is None else ids) % 2 == 0


def test_every_method_at_once_leaves_a_history_that_replays():
    sampler = lk.Sampler(5, **STATEFUL)

    def saved():
        assert len(lk.Sampler.from_state(state := sampler.state()).tokens) == len(state["tokens"])

    race(
        *unless_in_use(
            lambda: sampler.sample(ROWS[0]),
            lambda: sampler.sample(ROWS[1], allowed=even),
            lambda: lk.sample_batch([lk.Sampler(), sampler], ROWS[:2]),
            lambda: lk.verify(sampler, ROWS, [1, 2]),
            lambda: sampler.filter_logits(ROWS[0]),
            lambda: sampler.accept(3),
            lambda: sampler.reset(range(200)),
            tolerating(sampler.rewind, ValueError, "rewind"),
            lambda: sampler.copy().sample(ROWS[0]),
            saved,
        ),
        seconds=1,
    )
    twin = lk.Sampler.from_state(sampler.state())
    assert [sampler.sample(row) for row in ROWS] == [twin.sample(row) for row in ROWS]


@pytest.mark.parametrize("settings", [{}, {"logprobs": 1}, {"processors": [lambda _, y: y]}])
def test_just_the_tokens_that_were_returned_are_recorded(settings):
    sampler, given = lk.Sampler(5, **settings), []
    race(
        *unless_in_use(
            lambda: given.append(sampler.sample(ROWS[0])),
            lambda: given.append(sampler.sample(ROWS[1], allowed=even)),
            lambda: given.extend(lk.sample_batch([sampler], ROWS[2:]).tolist()),
        )
    )
    assert sorted(sampler.tokens) == sorted(given) != []


def test_no_other_thread_gets_between_the_calls_of_one_draw():
    sampler = lk.Sampler(5)

    def allowed(ids):
        with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="in use"):
            pool.submit(sampler.accept, 1).result()
        return even(ids)

    assert [sampler.sample(ROWS[0], allowed=allowed)] == sampler.tokens


def test_a_state_has_the_seed_of_its_own_prompt():
    sampler, seeds, seen = lk.Sampler(), {}, []

    def reset():
        sampler.reset([len(seeds)])
        seeds[len(seeds)] = str(sampler.seed)

    reset()
    race(reset, lambda: seen.append(sampler.state()))
    assert all(seeds[state["prompt"][0]] == state["seed"] for state in seen)


def test_a_collection_may_reset_a_sampler_whose_history_is_being_read():
    """Its finalizers let other threads run, wherever it starts."""
    sampler, thresholds = lk.Sampler(5, mirostat=2), gc.get_threshold()
    for threshold in range(1, 30):
        for _ in range(50):
            sampler.accept(7)
        gc.collect(0)
        held = [[] for _ in range(100)]  # Lists from the free list would start no collection.
        gc.set_threshold(gc.get_count()[0] + threshold)
        gc.callbacks.append(lambda *_: sampler.reset())
        try:
            while tokens := sampler.tokens:
                held.append(tokens)
        finally:
            gc.callbacks.pop()
            gc.set_threshold(*thresholds)
        assert {token for tokens in held for token in tokens} <= {7}


def test_rows_that_another_thread_expires():
    current, best = [lk.Rows(ROWS)], lk.argmax(ROWS).tolist()

    def renew():
        current[0].expire()
        current[0] = lk.Rows.merged([ROWS, lk.Rows(ROWS)])

    def check(kernel):
        assert list(kernel(current[0])) == best

    kernels = [
        lk.argmax,
        lambda rows: lk.argmax(lk.merge([rows, rows])),
        lambda rows: [lk.argmax(rows[i]) for i in range(len(rows))],
        lambda rows: lk.sample_batch([lk.Sampler(top_k=1, logprobs=1) for _ in best], rows),
    ]
    race(renew, *(tolerating(partial(check, each), ValueError, "expired") for each in kernels))


def test_a_draw_whose_rows_expire_before_its_report_records_nothing():
    rows, sampler = lk.Rows(ROWS[0]), lk.Sampler(logprobs=1)

    def allowed(ids):
        rows.expire()
        return np.ones(len(ids), bool)

    with pytest.raises(ValueError, match="expired"):
        sampler.sample(rows, allowed=allowed)
    assert sampler.tokens == []
