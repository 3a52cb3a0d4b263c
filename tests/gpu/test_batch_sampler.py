"""A BatchSampler on the device."""

import functools

import numpy as np
import pytest
import torch
from gpu.engines import never_waiting
from support import device as devices
from support.batches import REQUESTS, SIZE, UNREPORTED, WIDTH, Batches, add, logits_of

import logitkit as lk


@pytest.fixture
def make(device):
    return functools.partial(lk.BatchSampler, vocab_size=SIZE, max_length=64, device=device)


@pytest.fixture
def put():
    return devices.put


class TestOnTheDevice(Batches):
    def test_bad_slots_in_a_device_array_give_minus_one(self, make, put):
        batch, logits = make(4), logits_of(np.random.default_rng(0), 7)
        twins = [add(batch, slot, REQUESTS[1]) for slot in range(3)]
        batch.remove(2)
        found = batch.sample(put(logits), put(np.array([0, 4, -7, 2, 3, 0, 1], np.int32)))
        assert found.tolist() == [twins[0].sample(logits[0]), *[-1] * 5, twins[1].sample(logits[6])]
        assert [batch.tokens(0), batch.tokens(1)] == [twin.tokens for twin in twins[:2]]

    @pytest.mark.parametrize(
        "edit",
        [
            lambda batch, put: batch.rewind(0, 1),
            lambda batch, put: batch.accept(0, put(SIZE)),
            lambda batch, put: batch.accept(0, [1] * 62),
        ],
    )
    def test_a_slot_that_cannot_follow_an_edit_is_emptied(self, make, put, edit):
        batch, logits = make(2), logits_of(np.random.default_rng(0), 2)
        twins = [add(batch, slot, {}) for slot in range(2)]
        edit(batch, put)
        assert batch.sample(put(logits), [0, 1]).tolist() == [-1, twins[1].sample(logits[1])]
        with pytest.raises(ValueError, match="emptied by an accept or a rewind"):
            batch.tokens(0)
        twin = add(batch, 0, {})
        assert batch.sample(put(logits[:1]), [0]).tolist() == [twin.sample(logits[0])]

    def test_what_a_slot_cannot_hold_raises(self, make, put):
        batch = make(1, vocab_size=30_000)
        batch.add(0, temperature=0, logit_bias=dict.fromkeys(range(4096), -1.0))
        with pytest.raises(ValueError, match="at most 4096 finite logit_bias"):
            batch.add(0, logit_bias=dict.fromkeys(range(4097), 1.0))
        with pytest.raises(ValueError, match="at most 256 KiB"):
            batch.add(0, logit_bias=dict.fromkeys(range(20_000), -np.inf))
        with pytest.raises(NotImplementedError, match="processors"):
            batch.add(0, processors=[print])
        with pytest.raises(ValueError, match="takes logits on its GPU"):
            batch.sample(np.zeros((1, 30_000)), [0])
        with pytest.raises(ValueError, match="takes logits on the CPU"):
            make(1, device=None).sample(put(np.zeros((1, SIZE))), [-1])
        with devices.capturing(), pytest.raises(ValueError, match="nor can add or remove"):
            batch.add(0)
        assert batch.sample(put(np.zeros((1, 30_000))), [0]).tolist() == [4096]

    def test_nothing_waits_for_the_device(self, make, put, device):
        batch, slots = make(6), put(np.arange(6))
        logits = put(logits_of(np.random.default_rng(0), 6, 2))
        with never_waiting(device):
            for slot, settings in enumerate(UNREPORTED):
                add(batch, slot, settings)
            tokens = batch.sample(logits[:, 0], slots)
            batch.rewind(slots)
            batch.accept(slots, tokens)
            found = batch.verify(logits, slots, tokens[:, None])
            batch.remove(0)
        assert batch.tokens(1)[:2] == [int(tokens[1]), int(found[1, 0])]

    @pytest.mark.skipif(not devices.HAS_GPU, reason="the emulator has no graphs")
    def test_one_graph_serves_requests_that_come_and_go(self, make, put):
        rng, batch, twins = np.random.default_rng(0), make(4), {}
        logits, slots = put(logits_of(rng, 4)), put(np.full(4, -1))
        mask = put(np.full((4, WIDTH // 32), -1, np.int32))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tokens, reports = batch.sample(logits, slots, mask), batch.logprobs
        used = torch.cuda.memory_allocated()
        for step in range(40):
            if step % 2 == 0:
                twins[step % 3] = add(batch, step % 3, REQUESTS[step // 2 % 6], [step])
            order, rows = rng.permutation(4).tolist(), logits_of(rng, 4)
            logits.copy_(put(rows))
            slots.copy_(put(order))
            graph.replay()
            for row, slot in enumerate(order):
                twin = twins.get(slot)
                assert tokens[row] == (twin.sample(rows[row]) if twin else -1)
                assert reports.ranks[row] == (twin.logprobs.rank if twin and twin.logprobs else -1)
        assert torch.cuda.memory_allocated() == used
