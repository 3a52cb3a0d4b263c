"""What a BatchSampler must do on any device. `put` moves an array there."""

import numpy as np
import pytest

import logitkit as lk
from logitkit.kernels import to_host

SIZE, WIDTH = 150, 160
REQUESTS = [
    {"temperature": 0},
    {"top_k": 9, "top_p": 0.9, "repetition_penalty": 1.4, "logprobs": 3},
    {"preset": "vllm", "min_p": 0.02, "top_p": 0.8, "frequency_penalty": 0.5, "softcap": 9.0},
    {"mirostat": 2, "logit_bias": {1: 2.0, 2: -np.inf}, "logprobs": 1, "final_logprobs": True},
    {"dry_multiplier": 2.0, "xtc_probability": 0.5, "mask": np.arange(SIZE) % 5 != 0},
    {"adaptive_target": 0.3, "min_tokens": 2, "end_tokens": [3], "vocab_size": 100},
]
UNREPORTED = [{k: v for k, v in each.items() if "logprobs" not in k} for each in REQUESTS]


def logits_of(rng, *shape):
    logits = rng.normal(size=(*shape, WIDTH)).astype(np.float32)
    logits[..., :6] += 4
    logits[..., SIZE:] = np.nan
    return logits


def add(batch, slot, settings, prompt=(1, 4, 1)):
    """Returns the Sampler that the slot must follow."""
    batch.add(slot, prompt, seed=slot, **settings)
    twin = lk.Sampler(slot, **{"vocab_size": SIZE} | settings)
    twin.reset(prompt)
    return twin


class Batches:
    def test_slots_follow_samplers_as_requests_come_and_go(self, make, put):
        rng, batch = np.random.default_rng(0), make(8)
        twins = {slot: add(batch, slot, settings) for slot, settings in enumerate(REQUESTS)}
        for step in range(12):
            slots = rng.permutation([*twins, -1, -1])[: rng.integers(1, 9)]
            logits, mask = logits_of(rng, len(slots)), rng.random((len(slots), WIDTH)) < 0.9
            found = batch.sample(put(logits), put(slots) if step % 2 else slots.tolist(), put(mask))
            assert found.tolist() == [
                twins[slot].sample(row, mask=allowed) if slot >= 0 else -1
                for slot, row, allowed in zip(slots, logits, mask, strict=True)
            ]
            reports = zip(*map(to_host, batch.logprobs), strict=True)
            for slot, (logprob, rank, ids, values) in zip(slots, reports, strict=True):
                if slot < 0 or (wanted := twins[slot].logprobs) is None:
                    assert (rank, *ids) == (-1,) * 21
                    assert np.isnan([logprob, *values]).all()
                    continue
                padding = 20 - len(wanted.top_ids)
                assert (rank, *ids) == (wanted.rank, *wanted.top_ids, *[-1] * padding)
                np.testing.assert_allclose(
                    [logprob, *values],
                    [wanted.logprob, *wanted.top_logprobs, *[-np.inf] * padding],
                    atol=2e-5,
                )
            if step % 3 == 2:
                batch.remove(gone := min(twins))
                del twins[gone]
                twins[7 - step // 3 % 2] = add(batch, 7 - step // 3 % 2, REQUESTS[step % 6], [step])
        for slot, twin in twins.items():
            assert batch.tokens(slot) == twin.tokens

    def test_accept_and_rewind(self, make, put):
        rng, batch = np.random.default_rng(1), make(6)
        twins = [add(batch, slot, settings) for slot, settings in enumerate(REQUESTS)]

        def assert_same_draws():
            logits = logits_of(rng, 6)
            assert batch.sample(put(logits), range(6)).tolist() == [
                twin.sample(row) for twin, row in zip(twins, logits, strict=True)
            ]

        assert_same_draws()
        batch.accept(put([3, 1, 3, -1, 2, 5]), put([4, 1, 5, 0, -1, 0]))
        batch.accept(4, [1, 4, 1])
        for slot, token in (3, 4), (1, 1), (3, 5), (5, 0), (4, 1), (4, 4), (4, 1):
            twins[slot].accept(token)
        assert_same_draws()
        assert batch.tokens(3) == twins[3].tokens
        batch.rewind(put([3, 5]), put(2))
        batch.rewind([1, 3], [3, 1])
        batch.rewind(0)
        for slot, count in (3, 3), (5, 2), (1, 3), (0, 1):
            twins[slot].rewind(count)
        assert_same_draws()
        resumed = lk.Sampler.from_state(batch.sampler(3).state())
        rows = logits_of(rng, 5)
        assert list(map(resumed.sample, rows)) == list(map(twins[3].sample, rows))

    def test_a_bad_row_and_a_full_slot_harm_no_other(self, make, put):
        batch, logits = make(3, max_length=5), logits_of(np.random.default_rng(2), 3)
        twins = [add(batch, slot, REQUESTS[1], [1] * (4 - slot)) for slot in range(3)]
        bad = logits.copy()
        bad[1, 7] = np.inf
        first = twins[0].sample(logits[0])
        assert batch.sample(put(bad), [0, 1, 2]).tolist() == [first, -1, twins[2].sample(logits[2])]
        assert np.isnan(to_host(batch.logprobs.logprobs)).tolist() == [False, True, False]
        wanted = [-1, twins[1].sample(logits[1]), twins[2].sample(logits[2])]
        assert batch.sample(put(logits), [0, 1, 2]).tolist() == wanted
        batch.rewind(0)
        assert batch.sample(put(logits[:1]), [0]).tolist() == [first]

    @pytest.mark.parametrize("rule", ["coupled", "ratio"])
    def test_drafts_of_a_whole_batch(self, make, put, rule):
        rng, batch = np.random.default_rng(3), make(6)
        twins = [add(batch, slot, settings) for slot, settings in enumerate(UNREPORTED)]
        lengths = set()
        for step in range(3):
            logits, slots = logits_of(rng, 7, 4), [*rng.permutation(6).tolist(), -1]
            drafts = np.zeros((7, 3), np.int64)
            for row, slot in enumerate(slots[:6]):
                drafter = twins[slot].copy()
                drafts[row] = [drafter.sample(each) for each in logits[row, :3]]
            drafts[0, 1], drafts[1, 2:] = 99, -1
            found = batch.verify(
                put(logits), put(slots) if step else slots, put(drafts), rule=rule
            ).tolist()
            wanted = lk.verify(
                [twins[slot] for slot in slots[:6]], logits[:6], drafts[:6], rule=rule
            )
            assert found == [text + [-1] * (4 - len(text)) for text in [*wanted, []]]
            lengths.update(map(len, wanted))
        assert {2, 3, 4} <= lengths
        assert [batch.tokens(slot) for slot in range(6)] == [twin.tokens for twin in twins]

    def test_drafts_at_a_bad_row_and_at_the_end_of_a_slot(self, make, put):
        batch, logits = make(5, max_length=5), np.zeros((5, 4, WIDTH), np.float32)
        logits[:, :, 7] = 9
        logits[0, 2, 0] = logits[1, 2, 0] = logits[4, 2, 0] = np.nan
        for slot, length in enumerate([1, 1, 3, 5, 1]):
            batch.add(slot, [1] * length, temperature=0, end_tokens=[7] * (slot == 4))
        drafts = [[7, 7, 7], [7, 8, 7], [7, 7, 7], [7, 7, 7], [7, 7, 7]]
        found = batch.verify(put(logits), range(5), drafts).tolist()
        texts = [[], [7, 7], [7, 7], [], [7]]
        assert found == [text + [-1] * (4 - len(text)) for text in texts]
        assert [batch.tokens(slot) for slot in range(5)] == texts

    def test_no_rows_and_no_reports(self, make, put):
        batch = make(2, max_logprobs=None)
        assert batch.sample(put(np.zeros((0, WIDTH), np.float32)), []).tolist() == []
        assert batch.logprobs is None
        with pytest.raises(ValueError, match="max_logprobs is None"):
            batch.add(0, logprobs=0)

    @pytest.mark.parametrize(
        ("use", "error", "words"),
        [
            (lambda batch, x: batch.add(3), ValueError, "slot must be from 0 to 2"),
            (lambda batch, x: batch.add(0, [1] * 65), ValueError, "65 tokens, but max_length"),
            (lambda batch, x: batch.add(0, top_p=2), ValueError, "top_p must be"),
            (lambda batch, x: batch.add(0, logprobs=21), ValueError, "max_logprobs is 20"),
            (lambda batch, x: batch.add(0, vocab_size=151), ValueError, "vocab_size must be"),
            (lambda batch, x: batch.add(0, logit_bias={SIZE: 1}), ValueError, "logit_bias ids"),
            (lambda batch, x: batch.add(0, mask=[True]), ValueError, "mask must be as long"),
            (lambda batch, x: batch.sample(x, [0, 0]), ValueError, "slot 0 twice"),
            (lambda batch, x: batch.sample(x, [0, 2]), ValueError, "slot 2 is free"),
            (lambda batch, x: batch.sample(x, [0, 3]), ValueError, "slots must be from -1 to 2"),
            (lambda batch, x: batch.sample(x, [0.0, 1.0]), TypeError, "slots must be integers"),
            (lambda batch, x: batch.sample(x, [0]), ValueError, "for each of the slots"),
            (lambda batch, x: batch.sample(x[:, :99], [0, 1]), ValueError, "at least vocab_size"),
            (lambda batch, x: batch.sample(x, [0, 1], [True]), ValueError, "mask must be as long"),
            (lambda batch, x: batch.accept(0, SIZE), ValueError, "tokens must be from -1 to 149"),
            (lambda batch, x: batch.accept([0, 1], [1, 2, 3]), ValueError, "one for each"),
            (lambda batch, x: batch.rewind(0, -1), ValueError, "count must be from 0"),
            (lambda batch, x: batch.tokens(2), ValueError, "slot 2 is free"),
            (lambda batch, x: batch.verify(x[None], [1], [[3]]), ValueError, "or logprobs"),
            (lambda batch, x: batch.verify(x[None], [0], [[3, 3]]), ValueError, "must have 3 rows"),
            (lambda batch, x: batch.verify(x[None], [0], [[999]]), ValueError, "draft tokens must"),
        ],
    )
    def test_a_mistake_raises_and_changes_nothing(self, make, put, use, error, words):
        batch, logits = make(3), logits_of(np.random.default_rng(4), 2)
        twins = [add(batch, 0, {"presence_penalty": 1.0}), add(batch, 1, REQUESTS[1])]
        with pytest.raises(error, match=words):
            use(batch, put(logits))
        assert batch.sample(put(logits), [0, 1]).tolist() == lk.sample_batch(twins, logits).tolist()
