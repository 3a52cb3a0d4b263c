"""`for_mlx` in mlx-lm's own loops, on SmolLM2 and on tiny random models."""

import itertools

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import BatchGenerator, generate_step, speculative_generate_step
from mlx_lm.models import llama
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from scipy import stats

import logitkit as lk

WIDTH = 96
PROMPT = [5, 9, 2, 40, 9, 17]
STATEFUL = {
    "repetition_penalty": 1.5,
    "frequency_penalty": 0.3,
    "penalize_prompt": False,
    "min_tokens": 5,
    "end_tokens": range(48),
    "mirostat": 2,
}


def tiny_model(seed=0, dtype=mx.float32):
    mx.random.seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = llama.Model(
        llama.ModelArgs(
            "llama",
            num_hidden_layers=1,
            rms_norm_eps=1e-5,
            vocab_size=WIDTH,
            tie_word_embeddings=False,
            **sizes,
        )
    )
    model.lm_head.weight *= 3
    model.set_dtype(dtype)
    return model


class Constant:
    """A model that gives one row, whatever it is fed."""

    layers = ()

    def __init__(self, row, dtype=mx.float32):
        self.row = mx.array(row, dtype)

    def __call__(self, tokens, cache):
        return mx.broadcast_to(self.row, (*tokens.shape, self.row.size))


@pytest.fixture(scope="module")
def tiny():
    return tiny_model()


@pytest.fixture(scope="module")
def smol(smol_repo):
    return mlx_lm.load(smol_repo)


def run(model, prompt=PROMPT, count=24, **arguments):
    steps = generate_step(mx.array(prompt), model, max_tokens=count, **arguments)
    return [token for token, _ in steps]


def by_hand(model, prompt, count, seed, **settings):
    sampler = lk.Sampler(seed, "mlx", **settings)
    sampler.reset(prompt)
    for _ in range(count):
        sampler.sample(np.array(model(mx.array([prompt + sampler.tokens]))[0, -1]))
    return sampler.tokens


@pytest.mark.parametrize("penalty", [None, 1.5])
def test_greedy_text_matches_stock(smol, penalty):
    def tokens(**arguments):
        responses = mlx_lm.stream_generate(*smol, "a b a b a", max_tokens=10, **arguments)
        return [response.token for response in responses]

    stock = tokens(logits_processors=make_logits_processors(repetition_penalty=penalty))
    assert tokens(**lk.for_mlx(temperature=0, repetition_penalty=penalty)) == stock
    assert (len(set(stock)) > 2) == bool(penalty)


def test_generate_repeats_with_a_seed(smol):
    first, again, other = (
        mlx_lm.generate(*smol, "Once", max_tokens=5, **lk.for_mlx(seed, top_p=0.95))
        for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.5},
        {"presence_penalty": 0.75},
        {"logit_bias": {3: 2.5, 9: -np.inf}},
    ],
    ids=str,
)
def test_greedy_tokens_and_logprobs_match_stock(dtype, settings):
    model = tiny_model(dtype=dtype)
    stock, ours = (
        [
            (token, logprobs.tolist())
            for token, logprobs in generate_step(mx.array(PROMPT), model, max_tokens=60, **hooks)
        ]
        for hooks in (
            {"logits_processors": make_logits_processors(**settings)},
            lk.for_mlx(temperature=0, **settings),
        )
    )
    assert ours == stock


def test_greedy_follows_mlx_lm_where_its_log_softmax_makes_a_tie():
    model = Constant([0.0, 2**-10, *[0.0] * 94], mx.bfloat16)
    assert run(model, count=1, **lk.for_mlx(temperature=0)) == run(model, count=1) == [0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        STATEFUL,
        {"top_k": 20, "top_p": 0.9, "min_p": 0.02, "temperature": 0.7, "xtc_probability": 0.5},
        {"repetition_penalty": 3, "penalty_window": 0, "softcap": 2.0, "vocab_size": 50},
        {"dry_multiplier": 2, "dry_allowed_length": 1, "top_k": 3},
        {"no_repeat_ngram_size": 1, "mask": np.arange(WIDTH) % 2 == 0},
        {"banned_sequences": [[token] for token in range(60)]},
        {"presence_penalty": 2, "top_k": 4, "order": ["top_k", "penalties", "temperature"]},
        {"processors": [lambda tokens, scores: np.roll(scores, len(tokens))]},
        {"sequence": 3, "shared_noise": True},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_tokens_are_a_samplers(tiny, settings):
    # Short pieces of prompt show that mlx-lm joins them all.
    tokens = run(tiny, prefill_step_size=2, **lk.for_mlx(7, **settings))
    assert tokens == by_hand(tiny, PROMPT, 24, 7, **settings)


def test_edge_rows():
    penalised = lk.for_mlx(temperature=0, repetition_penalty=5)
    assert run(Constant([2, 1.9]), [0], 1, **penalised) == [1]
    capped = lk.for_mlx(temperature=0, softcap=30)
    assert run(Constant([100, 110], mx.bfloat16), [0], 1, **capped) == [1]
    for settings in ({}, {"repetition_penalty": 2}):
        with pytest.raises(lk.LogitsError, match="NaN"):
            run(Constant([np.nan, 1, 2]), [0], **lk.for_mlx(**settings))


@pytest.mark.parametrize(
    ("dtype", "cuts"),
    [
        (mx.bfloat16, {}),
        (mx.bfloat16, {"min_p": 0.1}),
        # mlx-lm keeps all the ties at a cut, so these have none.
        (mx.float32, {"top_p": 0.8, "top_k": 20}),
    ],
    ids=str,
)
def test_frequencies_match_stock(tiny, dtype, cuts):
    model, count = Constant(tiny(mx.array([PROMPT]))[0, -1], dtype), 3000
    mx.random.seed(0)
    stock = run(model, count=count, sampler=make_sampler(temp=0.8, **cuts))

    def p_value(**planted):
        ours = run(model, count=count, **lk.for_mlx(0, temperature=0.8, **cuts, **planted))
        table = np.array([np.bincount(tokens, minlength=WIDTH) for tokens in (stock, ours)])
        common = table.sum(0) >= 20
        table = np.column_stack([table[:, common], table[:, ~common].sum(1)])
        return stats.chi2_contingency(table[:, table.any(0)]).pvalue

    assert p_value() > 0.001
    assert p_value(logit_bias={int(np.bincount(stock).argmax()): 0.4}) < 1e-4


def test_reuse_gives_what_new_hooks_give(tiny):
    hooks = lk.for_mlx(3, **STATEFUL)
    prompt = PROMPT
    for follow in (
        lambda prompt, _: prompt,
        lambda prompt, tokens: prompt + tokens,
        lambda prompt, tokens: prompt + tokens[:2],
        lambda prompt, _: prompt[:-1],
        lambda *_: [1],
        lambda *_: [1],
        lambda *_: None,
    ):
        tokens = run(tiny, prompt, 8, **hooks)
        assert tokens == by_hand(tiny, prompt, 8, 3, **STATEFUL)
        prompt = follow(prompt, tokens)


def test_a_prompt_that_ends_with_the_step_ahead_is_a_new_one(tiny):
    hooks = lk.for_mlx(3, **STATEFUL)
    run(tiny, count=4, **hooks)
    prompt = PROMPT + by_hand(tiny, PROMPT, 5, 3, **STATEFUL)
    assert run(tiny, prompt, **hooks) == by_hand(tiny, prompt, 24, 3, **STATEFUL)


def test_int64_prompts_that_grow_are_new_ones(tiny):
    hooks, expected = lk.for_mlx(temperature=0), run(tiny, count=6)
    prompts = [np.array(PROMPT + expected[:count], np.int64) for count in range(6)]
    assert [run(tiny, prompt, 1, **hooks)[0] for prompt in prompts] == expected


def test_two_generations_at_once_raise(tiny):
    hooks = lk.for_mlx(3)
    first, second = (generate_step(mx.array(ids), tiny, **hooks) for ids in (PROMPT, [1, 2]))
    next(first)
    next(second)
    with pytest.raises(RuntimeError, match="call for_mlx for each"):
        next(first)


def test_reuse_after_an_abandoned_or_failed_generation(tiny):
    def failing(_tokens, _logits):
        raise KeyboardInterrupt

    hooks = lk.for_mlx(3, **STATEFUL)
    expected = run(tiny, **hooks)
    next(generate_step(mx.array(PROMPT), tiny, **hooks))
    assert run(tiny, **hooks) == expected
    with pytest.raises(KeyboardInterrupt):
        run(tiny, **hooks | {"logits_processors": [*hooks["logits_processors"], failing]})
    assert run(tiny, **hooks) == expected


@pytest.mark.parametrize("prompt", [None, PROMPT])
def test_without_a_seed_each_generation_is_fresh_and_can_be_repeated(tiny, prompt):
    hooks = lk.for_mlx(prompt=prompt)
    first, second = run(tiny, **hooks), run(tiny, **hooks)
    assert first != second == run(tiny, **lk.for_mlx(hooks["sampler"].seed))


def test_all_of_the_prompt_is_folded_into_the_seed():
    hooks, model = lk.for_mlx(1), Constant([0.0] * WIDTH)
    assert len({tuple(run(model, [first, 1, 2], 6, **hooks)) for first in range(24)}) == 24


def test_a_cached_prompt_counts_when_it_is_given(tiny):
    cache = make_prompt_cache(tiny)
    tiny(mx.array([PROMPT[:4]]), cache=cache)
    hooks = lk.for_mlx(3, prompt=mx.array(PROMPT), repetition_penalty=2)
    tokens = run(tiny, PROMPT[4:], prompt_cache=cache, **hooks)
    assert tokens == by_hand(tiny, PROMPT, 24, 3, repetition_penalty=2)
    with pytest.raises(ValueError, match="call for_mlx for each prompt"):
        run(tiny, [1, 2], **hooks)


def speculate(model, draft, **arguments):
    steps = speculative_generate_step(mx.array(PROMPT), model, draft, max_tokens=40, **arguments)
    tokens, _, drafted = zip(*steps, strict=True)
    return list(tokens), sum(drafted)


@pytest.mark.parametrize("length", [1, 2, 4])
def test_a_draft_model_changes_no_token(tiny, length):
    expected = by_hand(tiny, PROMPT, 40, 3, **STATEFUL)
    hooks = lk.for_mlx(3, prompt=PROMPT, logprobs=1, **STATEFUL)
    accepted = []
    for draft in (tiny_model(seed=1), tiny):
        tokens, drafted = speculate(tiny, draft, num_draft_tokens=length, **hooks)
        assert tokens == expected
        assert [report.token for report in hooks["sampler"].logprobs[:40]] == expected
        accepted.append(drafted)
    assert 0 < accepted[0] < accepted[1] == 40 - 40 // (length + 1)


def test_a_draft_model_needs_the_prompt_and_some_drafts(tiny):
    with pytest.raises(ValueError, match=r"draft_model.*prompt=ids"):
        speculate(tiny, tiny, **lk.for_mlx())
    with pytest.raises(ValueError, match="num_draft_tokens"):
        speculate(tiny, tiny, num_draft_tokens=0, **lk.for_mlx(1, prompt=PROMPT))


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.5}], ids=str)
def test_other_processors_take_effect_before_or_after_ours(tiny, place, settings):
    hooks = lk.for_mlx(1, **settings)
    odd = mx.arange(WIDTH) % 2 == 1
    hooks["logits_processors"].insert(place, lambda _, logits: mx.where(odd, logits, -mx.inf))
    assert run(tiny, **hooks) == by_hand(tiny, PROMPT, 24, 1, mask=np.array(odd), **settings)


@pytest.mark.parametrize("final", [False, True])
def test_reports(final):
    row = np.float32([3, 1, 2, 0])
    settings = {"logprobs": 2, "final_logprobs": final, "repetition_penalty": 2, "top_k": 3}
    hooks, sampler = lk.for_mlx(1, **settings), lk.Sampler(1, "mlx", **settings)
    sampler.reset([0])
    tokens = run(Constant(row), [0], 6, **hooks)
    for token, report in zip(tokens, hooks["sampler"].logprobs[:6], strict=True):
        assert report.token == token == sampler.sample(row)
        assert report.top_ids == sampler.logprobs.top_ids
        assert report.logprob == pytest.approx(sampler.logprobs.logprob, abs=1e-5)


def batch_tokens(generator, uids):
    tokens = {uid: [] for uid in uids}
    try:
        for response in itertools.chain.from_iterable(iter(generator.next_generated, [])):
            tokens[response.uid].append(response.token)
    finally:
        generator.close()
    return list(tokens.values())


def test_a_batch_takes_hooks_for_each_sequence(tiny):
    prompts = [PROMPT, [4, 8], [7]]
    hooks = [lk.for_mlx(3, **STATEFUL) for _ in prompts]
    generator = BatchGenerator(tiny, max_tokens=10)
    uids = generator.insert(
        prompts,
        samplers=[each["sampler"] for each in hooks],
        logits_processors=[each["logits_processors"] for each in hooks],
    )
    expected = [by_hand(tiny, prompt, 10, 3, **STATEFUL) for prompt in prompts]
    assert batch_tokens(generator, uids) == expected

    generator = BatchGenerator(tiny, max_tokens=10, **lk.for_mlx())
    with pytest.raises(ValueError, match="one sequence"):
        batch_tokens(generator, generator.insert([PROMPT, PROMPT]))


@pytest.mark.parametrize(
    ("alone", "missing"), [("sampler", "logits processor"), ("logits_processors", "sampler")]
)
def test_one_hook_alone_raises_before_any_token(tiny, alone, missing):
    hooks = lk.for_mlx(repetition_penalty=2)
    run(tiny, **hooks)
    with pytest.raises(RuntimeError, match=f"without its {missing}"):
        next(generate_step(mx.array(PROMPT), tiny, **{alone: hooks[alone]}))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"top_pp": 0.9}, TypeError, "did you mean top_p"),
        ({"temperature": -1}, ValueError, "temperature"),
        ({"prompt": "Hello"}, TypeError, "token ids"),
        ({"prompt": [-1]}, ValueError, "prompt"),
        ({"repetition_penalty": 2, "order": ["temperature", "penalties"]}, ValueError, "begin"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        lk.for_mlx(**settings)


def test_dlpack_is_not_used(monkeypatch):
    """On Metal it gives a handle that the CPU cannot read."""
    for name in ("__dlpack__", "__dlpack_device__"):
        monkeypatch.delattr(mx.array, name)
    model = tiny_model(dtype=mx.bfloat16)
    assert len(run(model, **lk.for_mlx(logprobs=1, repetition_penalty=2))) == 24


def test_a_missing_mlx_is_named(python):
    result = python("-c", "import sys, logitkit; sys.modules['mlx'] = None; logitkit.for_mlx()")
    assert b'pip install ".[mlx]"' in result.stderr


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"top_p": 0.5, "min_p": 0.1, "min_keep": 3}, {"top_p": 0.5, "min_p": 0.1}),
        ({"min_p": 0.9, "min_keep": 3}, {"min_p": 0.9}),
        ({"xtc_probability": 1.0, "min_keep": 5}, {"xtc_probability": 1.0, "xtc_threshold": 0.1}),
        ({"xtc_probability": 1.0, "temperature": 0}, {"xtc_probability": 1.0, "temp": 0}),
    ],
)
def test_min_keep_and_greedy_xtc_are_mlx_lms(ours, theirs):
    model = Constant(np.log([0.6, 0.2, 0.12, 0.05, 0.03]).tolist())
    stock = make_sampler(**{"temp": 1.0} | theirs, min_tokens_to_keep=ours.get("min_keep", 1))
    mx.random.seed(0)
    wanted = set(run(model, [0], 150, sampler=stock))
    assert set(run(model, [0], 150, **lk.for_mlx(1, **ours))) == wanted
