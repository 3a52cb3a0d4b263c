"""The Sampler's history, reports, processors and batches."""

import copy
import threading

import numpy as np
import pytest
from scipy import stats
from support.strategies import pack

import logitkit as lk
from logitkit import kernels, reference

ROWS = (np.random.default_rng(0).normal(size=(24, 400)) * 2).astype(np.float32)
MIXED = [
    {},
    {"temperature": 0},
    {"top_p": 0.9, "repetition_penalty": 1.5, "logprobs": 2},
    {"mirostat": 2, "logprobs": 1, "final_logprobs": True},
    {"dry_multiplier": 2, "top_k": 3, "softcap": 4},
    {"adaptive_target": 0.2, "min_p": 0.05, "vocab_size": 300},
]


def text_of(sampler, rows=ROWS):
    return [sampler.sample(row) for row in rows]


def test_it_is_sample_with_a_folded_seed_and_counted_steps():
    settings = {"temperature": 0.8, "top_p": 0.9, "temperature_last": True, "logit_bias": {3: 4}}
    settings |= {"mask": np.arange(400) % 3 == 0, "sequence": 7, "softcap": 9.0}
    for shared in False, True:
        sampler = lk.Sampler(42, shared_noise=shared, **settings)
        sampler.reset([5, 6, 7])
        seed = 42 if shared else kernels.fold_prompt(42, [5, 6, 7])
        assert text_of(sampler) == lk.sample(ROWS, seed=seed, step=range(24), **settings).tolist()
        assert (sampler.prompt, len(sampler.tokens), sampler.seed) == ([5, 6, 7], 24, 42)


def test_without_a_seed_each_reset_is_fresh_and_can_be_repeated():
    sampler = lk.Sampler()
    first, seed = text_of(sampler), sampler.seed
    sampler.reset()
    assert text_of(sampler) != first == text_of(lk.Sampler(seed))


@pytest.mark.parametrize("settings", MIXED)
def test_rewinding_leaves_no_trace(settings):
    sampler, straight = lk.Sampler(1, **settings), lk.Sampler(1, **settings)
    for row in ROWS:
        text_of(sampler, ROWS[:3])
        sampler.accept(9)
        sampler.rewind(4)
        assert sampler.logprobs is None
        assert sampler.sample(row) == straight.sample(row)
    assert sampler.state() == straight.state()


@pytest.mark.parametrize("make_copy", [lk.Sampler.copy, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("settings", MIXED)
def test_a_copy_goes_its_own_way(make_copy, settings):
    sampler = lk.Sampler(**settings)
    text_of(sampler)
    twin = make_copy(sampler)
    later = text_of(sampler)
    del sampler
    assert len(twin.tokens) == 24
    assert text_of(twin) == later


def test_the_callers_containers_are_copied():
    mask, banned = np.array([True, True, False]), [[1]]
    sampler = lk.Sampler(1, mask=mask, banned_sequences=banned)
    mask[:], banned[0][0] = True, 0
    assert set(text_of(lk.Sampler.from_state(sampler.state()), np.zeros((20, 3)))) == {0}


def test_a_draws_own_mask_and_bias_add_to_the_samplers():
    sampler = lk.Sampler(temperature=0, mask=pack(np.arange(5) > 0), logit_bias={2: 1.0})
    assert sampler.sample([9, 8, 0, 1.5, 0], mask=np.arange(5) != 1, logit_bias={2: 1.0}) == 2
    assert lk.Sampler().sample([0, 0, 0, 0], draw=0.6) == 2


def test_known_cases():
    for row, penalty in ([-1, -1.1], 1.2), ([2, 1.9], 5):
        sampler = lk.Sampler(temperature=0, repetition_penalty=penalty)
        sampler.accept(0)
        assert sampler.sample(row) == 1
    sampler = lk.Sampler(temperature=0, min_tokens=1, end_tokens={2, 3})
    assert text_of(sampler, [[0, 1, 2, 5]] * 2) == [1, 3]


def test_a_refused_row_is_not_recorded():
    sampler = lk.Sampler(1, mirostat=2, logprobs=1)
    sampler.sample([0.0, 1.0])
    before = sampler.state()
    with pytest.raises(lk.LogitsError, match="token 1 is NaN"):
        sampler.sample([0, np.nan])
    assert sampler.sample([0, np.nan], errors="mark") == -1
    assert (sampler.state(), sampler.logprobs) == (before, None)


def test_raw_logprobs_are_the_models_own():
    sampler = lk.Sampler(
        1, temperature=2, logit_bias={7: 50}, softcap=5, vocab_size=300, top_k=2, logprobs=3
    )
    wanted = reference.log_softmax(ROWS[0], softcap=5, vocab_size=300)
    assert sampler.sample(ROWS[0]) == 7
    token, logprob, rank, top_ids, top_logprobs = sampler.logprobs
    assert (token, rank) == (7, 1 + np.count_nonzero(wanted > wanted[7]))
    assert top_ids == np.argsort(-wanted)[:3].tolist()
    np.testing.assert_allclose([logprob, *top_logprobs], wanted[[7, *top_ids]], atol=1e-5)


def test_processors_run_between_penalties_and_cuts():
    seen = []

    def look(tokens, scores):
        seen.append((tokens.tolist(), scores.tolist()))
        scores[1] = -np.inf

    sampler = lk.Sampler(
        processors=[look, lambda _, scores: scores + np.array([0, 0, 3])],
        presence_penalty=1,
        logit_bias={1: 2},
        top_k=1,
        logprobs=0,
    )
    sampler.reset([0])
    logits = np.array([3, 3, 0], np.float32)
    assert sampler.sample(logits) == 2
    assert seen == [([0], [2, 5, 0])]
    assert logits.tolist() == [3, 3, 0]
    assert sampler.logprobs.logprob == pytest.approx(-lk.nll(logits, 2))


def test_a_processor_that_does_nothing_changes_nothing():
    settings = {"repetition_penalty": 2, "softcap": 3, "logit_bias": {1: 1}, "top_p": 0.8}
    idle = lk.Sampler(1, processors=[lambda *_: None], **settings)
    assert text_of(idle) == text_of(lk.Sampler(1, **settings))


@pytest.mark.parametrize(
    ("processor", "error"),
    [(lambda _, scores: 1 / 0, ZeroDivisionError), (lambda _, scores: scores[1:], ValueError)],
)
def test_a_failing_processor_raises(processor, error):
    sampler = lk.Sampler(processors=[processor])
    with pytest.raises(error):
        sampler.sample(ROWS[0])
    assert sampler.tokens == []


@pytest.fixture(params=[[], [lambda _, scores: -scores]], ids=["native", "with a processor"])
def samplers(request):
    settings = [{"processors": request.param}, *(MIXED * 4)[1:]]
    return [lk.Sampler(seed, **each) for seed, each in enumerate(settings)]


def test_a_batch_gives_each_sampler_its_own_token(torch, samplers):
    alone, masks = [each.copy() for each in samplers], np.abs(ROWS) < 4
    wide = np.pad(ROWS, ((0, 0), (0, 40_000)), constant_values=-9)  # enough for threads
    masks = np.pad(masks, ((0, 0), (0, 40_000)), constant_values=True)
    for _ in range(5):
        tokens = lk.sample_batch(samplers, torch.tensor(wide), mask=masks)
        assert tokens.dtype == torch.int64
        for row, each in enumerate(alone):
            assert each.sample(wide[row], mask=masks[row]) == tokens[row]
            assert each.logprobs == samplers[row].logprobs


def test_a_batch_that_raises_changes_no_sampler(samplers):
    rows = ROWS.copy()
    rows[20, 3] = np.inf
    with pytest.raises(lk.LogitsError, match="row 20"):
        lk.sample_batch(samplers, rows)
    with pytest.raises(RuntimeError, match="twice"):
        lk.sample_batch([*samplers[:-1], samplers[0]], ROWS)
    with pytest.raises(ValueError, match="one row per sampler"):
        lk.sample_batch(samplers, ROWS[1:])
    assert not any(each.tokens for each in samplers)
    assert lk.sample_batch(samplers, rows, errors="mark")[20] == -1
    assert [len(each.tokens) for each in samplers] == [1] * 20 + [0] + [1] * 3


def test_xtcs_coin_is_fair_and_apart_from_the_tokens_noise():
    logits, draws = np.log([0.5, 0.3, 0.15, 0.05]), 20_000
    counts = np.bincount(text_of(lk.Sampler(1, xtc_probability=0.4), [logits] * draws))

    def p_value(chance):
        mixed = (1 - chance) * np.exp(logits) + chance * np.array([0, 0, 0.75, 0.25])
        return stats.chisquare(counts, draws * mixed).pvalue

    assert p_value(0.4) > 1e-3
    assert p_value(0.43) < 1e-6


def test_threads_on_one_sampler_get_a_token_or_an_error():
    sampler, drawn = lk.Sampler(1, dry_multiplier=1, frequency_penalty=1), []
    row = np.resize(ROWS, 50_000)

    def draw():
        for _ in range(500):
            try:
                drawn.append(sampler.sample(row))
            except RuntimeError:
                drawn.append(None)

    threads = [threading.Thread(target=draw) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(drawn) == 2000
    assert sorted(sampler.tokens) == sorted(token for token in drawn if token is not None)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"repeat_penalty": 1.1}, TypeError, "unknown setting 'repeat_penalty'; did you mean"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be finite and > 0, got 0"),
        ({"temperature": [1, 2]}, TypeError, "temperature must be a float"),
        ({"mirostat": 3}, ValueError, "mirostat must be 0, 1 or 2, got 3"),
        ({"mirostat": 1, "adaptive_target": 0.5}, ValueError, "choose one"),
        ({"min_tokens": 2}, ValueError, "min_tokens needs end_tokens"),
        ({"final_logprobs": True}, ValueError, "final_logprobs needs logprobs"),
        ({"order": ["top_p"], "top_k": 4}, ValueError, "top_k is on, but order does not name it"),
        ({"order": ["top_p", "top_p"]}, ValueError, "order names top_p twice"),
        ({"order": ["tail_free"]}, ValueError, "order must name some of .* got 'tail_free'"),
        ({"order": "top_k"}, TypeError, "order takes a list of stage names"),
        ({"order": ["temperature", "xtc"], "temperature_last": True}, ValueError, "does not end"),
        ({"banned_sequences": [1, 2]}, TypeError, "banned_sequences takes a list of lists of ids"),
        ({"banned_sequences": [[1], []]}, ValueError, r"banned_sequences\[1\] is empty"),
        ({"dry_breakers": ["\n"]}, TypeError, "dry_breakers takes a list of token ids"),
        ({"end_tokens": [-1]}, ValueError, "a token id in end_tokens must be in .* got -1"),
        ({"logit_bias": {1: np.inf}}, ValueError, r"logit_bias\[1\] must be finite or -inf"),
        ({"mask": np.ones((2, 4), bool)}, ValueError, "mask must have one row"),
        ({"processors": len}, TypeError, "processors must be a list of callables"),
        ({"preset": "ollama"}, ValueError, "preset must be one of"),
        ({"seed": -1}, ValueError, "seed must be in"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        lk.Sampler(**settings)


@pytest.mark.parametrize(
    ("settings", "use", "message"),
    [
        ({"banned_sequences": [[1, 400]]}, text_of, r"banned_sequences ids .* \[0, 400\), got 400"),
        ({"logit_bias": {400: 1}}, text_of, r"logit_bias ids must be in \[0, 400\), got 400"),
        ({"mask": np.ones(9, bool)}, text_of, "as long as the row"),
        ({"logprobs": 401}, text_of, r"logprobs must be in \[0, 400\], got 401"),
        ({}, lambda sampler: sampler.sample(ROWS), "draws from one row"),
        ({}, lambda sampler: sampler.sample(ROWS[0], draw=1.0), "draw must be in"),
        ({}, lambda sampler: sampler.rewind(1), r"rewind must be in \[0, 0\], got 1"),
        ({}, lambda sampler: sampler.accept(-1), "token must be in"),
        ({}, lambda sampler: sampler.reset([1, 2**24]), "a token id in prompt must be in"),
    ],
)
def test_bad_use_changes_nothing(settings, use, message):
    sampler = lk.Sampler(**settings)
    sampler.reset([8])
    with pytest.raises(ValueError, match=message):
        use(sampler)
    assert (sampler.prompt, sampler.tokens) == ([8], [])
