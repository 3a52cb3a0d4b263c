"""Threads change the time taken and nothing else."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import logitkit as lk

LOGITS = np.random.default_rng(0).normal(size=(64, 50_000)).astype(np.float32)


@pytest.fixture(autouse=True)
def four_threads():
    lk.set_num_threads(4)
    yield
    lk.set_num_threads(None)


def draws(seed=1):
    return lk.sample(LOGITS, top_p=0.9, seed=seed, step=0).tolist()


def in_forked_child(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function).get(timeout=60)


def unseeded():
    return [lk.sample(LOGITS[0]) for _ in range(8)]


def test_the_default_is_the_cores_of_this_process():
    lk.set_num_threads(None)
    assert lk.get_num_threads() == len(os.sched_getaffinity(0))


def test_the_thread_count_changes_no_result():
    threaded = draws(), lk.logsumexp(LOGITS).tolist()
    lk.set_num_threads(1)
    assert (draws(), lk.logsumexp(LOGITS).tolist()) == threaded


def test_the_first_bad_row_is_named():
    logits = LOGITS.copy()
    logits[17:, 5] = np.nan
    for _ in range(20):
        with pytest.raises(lk.LogitsError, match="row 17"):
            lk.argmax(logits)


def test_many_python_threads():
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(draws, range(30))) == [draws(seed) for seed in range(30)]


def test_fork_while_threads_run():
    with ThreadPoolExecutor(1) as pool:
        busy = pool.map(draws, [1] * 60)
        assert all(in_forked_child(draws) == draws() for _ in range(4))
        assert all(tokens == draws() for tokens in busy)


def test_unseeded_calls_are_fresh_in_forked_workers_too():
    unseeded()
    runs = [in_forked_child(unseeded), in_forked_child(unseeded), unseeded(), unseeded()]
    assert len(set(map(tuple, runs))) == 4
    assert len(set(lk.sample(np.zeros((9, 50_000)), sequence=0).tolist())) > 1


def pool_states():
    before = set(Path("/proc/self/task").iterdir())
    draws()
    time.sleep(0.2)
    started = set(Path("/proc/self/task").iterdir()) - before
    return [(task / "stat").read_text().rpartition(")")[2].split()[0] for task in started]


def test_idle_threads_sleep():
    assert in_forked_child(pool_states) == ["S"] * 3


def test_a_row_rewritten_meanwhile_gives_a_token_or_an_error(isa):
    row, stop = LOGITS[0].copy(), threading.Event()

    def rewrite():
        while not stop.is_set():
            for value in np.nan, LOGITS[1] * 50, -np.inf, LOGITS[2], np.inf, LOGITS[3]:
                row[:] = value

    writer = threading.Thread(target=rewrite)
    writer.start()
    try:
        for cuts in [{}, {"top_p": 0.5}, {"top_k": 40}, {"top_k": 9000, "top_p": 0.9}] * 40:
            assert -1 <= lk.sample(row, errors="mark", **cuts) < len(row)
            assert -1 <= lk.sample(row, errors="mark", draw=0.7, softcap=9.0, **cuts) < len(row)
    finally:
        stop.set()
        writer.join()
