"""The limits of docs/limits.md."""

import numpy as np
import pytest

import logitkit as lk

MOST = 2**24


def test_all_beyond_them_is_refused_under_a_cap_on_memory(script, tiny_gguf, tmp_path):
    (long := tmp_path / "long.txt").write_bytes(b"a" * (MOST + 1))
    outcomes = script("beyond.py", tiny_gguf, long)
    assert outcomes
    assert [each for each in enumerate(outcomes) if each[1][0] not in each[1][1]] == []


def test_the_widest_row_and_the_largest_merge():
    row = np.zeros(MOST, np.float16)
    row[-1] = 100
    assert lk.sample(row, top_p=0.9) == MOST - 1
    assert lk.argmax(lk.Rows.merged([lk.Rows.merged([row[-8:]] * 32)] * 32)) == 7


def test_a_full_history_refuses_more_and_stays_usable():
    sampler, rows = lk.Sampler(1), np.zeros((2, 8))
    sampler.reset(np.ones(MOST - 1, np.int8))
    token = sampler.sample(rows[0])
    for call in (
        lambda: sampler.sample(rows[0]),
        lambda: sampler.accept(1),
        lambda: lk.verify(sampler, rows, [1]),
    ):
        with pytest.raises(ValueError, match="history is full"):
            call()
    sampler.rewind()
    assert sampler.sample(rows[0]) == token


def test_samplers_from_an_iterator_keep_their_processors():
    samplers = [lk.Sampler(temperature=0, processors=[lambda _, scores: -scores])]
    assert lk.sample_batch(iter(samplers), [[0.0, 1.0]]).tolist() == [0]
