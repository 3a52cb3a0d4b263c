"""A BatchSampler on the CPU."""

import functools

import numpy as np
import pytest
from support.batches import SIZE, Batches

import logitkit as lk


@pytest.fixture
def make():
    return functools.partial(lk.BatchSampler, vocab_size=SIZE, max_length=64)


@pytest.fixture
def put():
    return np.array


class TestOnTheCpu(Batches):
    def test_edits_that_a_slot_cannot_follow_raise_before_any_is_made(self, make):
        batch = make(2, max_length=3)
        batch.add(0, [1])
        batch.add(1, [1, 2])
        with pytest.raises(ValueError, match="slot 1 has room for 1 tokens, not 2"):
            batch.accept([0, 1, 1], 5)
        batch.accept([0, 1], 5)
        with pytest.raises(ValueError, match="slot 1 has drawn 1 tokens, not 2"):
            batch.rewind([0, 1], [1, 2])
        assert [batch.tokens(0), batch.tokens(1)] == [[5], [5]]

    def test_processors_run(self, make):
        batch = make(2)
        batch.add(1, processors=[lambda tokens, row: np.where(np.arange(SIZE) == 9, 0, -np.inf)])
        assert batch.sample(np.zeros((2, SIZE)), [-1, 1]).tolist() == [-1, 9]
