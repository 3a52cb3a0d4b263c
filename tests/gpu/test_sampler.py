"""A Sampler on the device follows its twin on the CPU: draws, reports, drafts and beams."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from support import strategies
from support.device import put
from support.strategies import seeded

import logitkit as lk
from logitkit.kernels import on_device, to_host
from logitkit.sampler.beams import extend
from logitkit.sampler.settings import SETTINGS, Works

pytestmark = pytest.mark.usefixtures("device")
fewer = settings(seeded, max_examples=seeded.max_examples // 5)

WIDTH = 150
# Few tokens are likely, so that histories repeat themselves.
LIKELY = st.sampled_from([0, 1, 2, 3, 64, 130])
CHOICES = {
    "temperature": st.sampled_from([0.0, 0.5, 1.7]),
    "top_k": st.sampled_from([1, 4, 100]),
    "top_p": st.sampled_from([0.3, 0.9]),
    "min_p": st.just(0.1),
    "softcap": st.just(6.0),
    "vocab_size": st.just(140),
    "repetition_penalty": st.sampled_from([0.7, 1.5]),
    "frequency_penalty": st.sampled_from([-0.2, 0.4]),
    "presence_penalty": st.just(0.8),
    "penalty_window": st.sampled_from([0, 1, 5]),
    "penalize_prompt": st.booleans(),
    "prompt_repetition_only": st.booleans(),
    "penalty_exempt": st.lists(LIKELY, max_size=2),
    "no_repeat_ngram_size": st.integers(1, 3),
    "banned_sequences": st.lists(st.lists(LIKELY, min_size=1, max_size=3), max_size=3),
    "ban_in_prompt": st.booleans(),
    "min_tokens": st.integers(0, 4),
    "logit_bias": st.dictionaries(LIKELY, st.sampled_from([-np.inf, -1.0, 2.0]), max_size=3),
    "mask": st.just(np.arange(WIDTH) % 7 != 2),
    "preset": st.sampled_from(["llama.cpp", "transformers", "vllm", "mlx"]),
    "sequence": st.integers(0, 3),
}
chains = st.fixed_dictionaries({"end_tokens": st.just([3])}, optional=CHOICES)
prompts = st.lists(LIKELY, max_size=8)


def logits_of(rng, *shape):
    logits = rng.normal(size=(*shape, WIDTH)).astype(np.float32)
    logits[..., [0, 1, 2, 3, 64, 130]] += 5
    return logits


def twins(chain, prompt=()):
    pair = lk.Sampler(5, **chain), lk.Sampler(5, **chain)
    for sampler in pair:
        sampler.reset(prompt)
    return pair


def assert_same_report(found, wanted):
    assert (found.token, found.rank, found.top_ids) == (wanted.token, wanted.rank, wanted.top_ids)
    np.testing.assert_allclose(
        [found.logprob, *found.top_logprobs], [wanted.logprob, *wanted.top_logprobs], atol=2e-5
    )


@fewer
@given(chains, prompts, strategies.generators())
def test_a_text_is_the_cpus(chain, prompt, rng):
    ours, theirs = twins(chain, prompt)
    for step, row in enumerate(logits_of(rng, 9)):
        extra = {"logit_bias": {1: 0.5}, "mask": np.arange(WIDTH) != 0} if step == 2 else {}
        extra |= {"draw": 0.6} if step == 3 else {}
        if step == 4:
            np.testing.assert_allclose(
                to_host(ours.filter_logits(put(row))), theirs.filter_logits(row), 1e-6
            )
        token = ours.sample(put(row), **extra)
        assert on_device(token)
        assert token.shape == ()
        assert int(token) == theirs.sample(row, **extra)
    assert ours.state() == theirs.state()


@fewer
@given(chains, st.booleans(), strategies.generators())
def test_reports_are_the_cpus(chain, final, rng):
    ours, theirs = twins(chain | {"logprobs": 3, "final_logprobs": final})
    for row in logits_of(rng, 3):
        assert int(ours.sample(put(row))) == theirs.sample(row)
        assert_same_report(ours.logprobs, theirs.logprobs)


@fewer
@given(st.lists(st.sampled_from(["gpu", "cpu", "accept", "rewind", "copy", "reset"]), max_size=14))
def test_the_history_stays_one_through_any_use(uses):
    ours, theirs = twins({"frequency_penalty": 2.0, "no_repeat_ngram_size": 2}, [0, 1])
    for use, row in zip([*uses, "gpu"], logits_of(np.random.default_rng(0), 15), strict=False):
        if use in ("gpu", "cpu"):
            assert int(ours.sample(put(row) if use == "gpu" else row)) == theirs.sample(row)
        elif use == "copy":
            ours = ours.copy()
        else:
            argument = {"accept": 64, "rewind": min(2, len(theirs.tokens)), "reset": [2]}[use]
            for sampler in ours, theirs:
                getattr(sampler, use)(argument)
    assert ours.tokens == theirs.tokens


def test_a_history_outgrows_its_first_room():
    ours, theirs = twins({"frequency_penalty": 0.01})
    rows = logits_of(np.random.default_rng(0), 17)
    for _ in range(65):  # each counts as 17 tokens until it is read back
        found = lk.verify(ours, put(rows), [-1] * 16)
        assert found[:1].tolist() == lk.verify(theirs, rows, [-1] * 16)
    assert ours.tokens == theirs.tokens


def test_a_batch_mixes_samplers_and_a_bad_row_records_nothing():
    kinds = [{"logprobs": 2}, {"top_k": 5, "logprobs": 1, "final_logprobs": True}, {}] * 30
    ours, theirs = zip(
        *(twins(kind | {"sequence": i}) for i, kind in enumerate(kinds)), strict=True
    )
    logits = logits_of(np.random.default_rng(0), len(kinds))
    logits[3, 0] = np.nan
    found = lk.sample_batch(ours, put(logits))
    assert found.tolist() == lk.sample_batch(theirs, logits, errors="mark").tolist()
    assert (ours[3].tokens, ours[3].logprobs, ours[2].logprobs) == ([], None, None)
    for row in 0, 1, 88:
        assert_same_report(ours[row].logprobs, theirs[row].logprobs)
    with pytest.raises(RuntimeError, match="twice in one batch"):
        lk.sample_batch([ours[0], ours[0]], put(logits[:2]))


def test_what_needs_the_cpu_says_so():
    sampler = lk.Sampler(0, processors=[lambda history, scores: None])
    row = put(np.zeros(9, np.float32))
    assert sampler.missing_on_device == "processors"
    for use in sampler.sample, sampler.filter_logits, lambda x: lk.sample_batch([sampler], x[None]):
        with pytest.raises(NotImplementedError, match="processors"):
            use(row)
    with pytest.raises(NotImplementedError, match="allowed"):
        lk.Sampler().sample(row, allowed=lambda ids: None)
    assert sampler.tokens == []


@fewer
@given(chains, prompts, st.sampled_from(["coupled", "ratio", "certain"]), strategies.generators())
def test_verdicts_are_the_cpus(chain, prompt, rule, rng):
    ours, theirs = zip(*(twins(chain | {"sequence": i}, prompt) for i in range(2)), strict=True)
    logits = logits_of(rng, 2, 4)
    proposal = (logits[:, :-1] + rng.normal(size=(2, 3, WIDTH)) / 2).astype(np.float32)
    drafts = lk.sample(proposal, seed=0, step=0, temperature=0.5)
    drafts[1, rng.integers(1, 4) :] = -1
    options = {"rule": "coupled" if rule == "coupled" else "ratio"}
    q = proposal if rule == "ratio" else None
    wanted = lk.verify(theirs, logits, drafts, draft_logits=q, **options)
    found = lk.verify(
        ours, put(logits), put(drafts) if rng.random() < 0.5 else drafts,
        draft_logits=None if q is None else put(q), **options,
    )  # fmt: skip
    assert found.tolist() == [text + [-1] * (4 - len(text)) for text in wanted]
    assert [sampler.tokens for sampler in ours] == wanted


def test_a_verdict_needs_only_the_rows_that_it_reaches():
    logits = np.array([[9, 0, 0], [0, 9, 0], [np.nan, 0, 0]], np.float32)
    sampler = lk.Sampler(temperature=0)
    for bad in [0, 1], [0, 3], [-2, 0], [-1, 0]:
        assert lk.verify(sampler, put(logits), put(bad)).tolist() == [-1, -1, -1]
    assert lk.verify(sampler, put(logits), [0, 2]).tolist() == [0, 1, -1]
    assert sampler.tokens == [0, 1]
    with pytest.raises(ValueError, match="draft tokens must be in"):
        lk.verify(sampler, put(logits), [0, 3])


@fewer
@given(
    chains,
    st.lists(prompts, min_size=1, max_size=3),
    st.sampled_from([1, 6, 500]),
    strategies.generators(),
)
def test_a_beam_step_is_the_cpus(chain, histories, k, rng):
    chain = {k: v for k, v in chain.items() if k in SETTINGS and Works.BEAMS in SETTINGS[k].works}
    chain["temperature"] = chain.get("temperature") or 1.0
    samplers = [twins(chain, history)[0] for history in histories]
    logits, scores = logits_of(rng, len(samplers)), rng.normal(size=len(samplers)).tolist()
    found, wanted = extend(samplers, put(logits), scores, k), extend(samplers, logits, scores, k)
    assert [each[2:] for each in found[:12]] == [each[2:] for each in wanted[:12]]
    np.testing.assert_allclose(
        [each[:2] for each in found][:12], [each[:2] for each in wanted][:12], atol=3e-5
    )
    np.testing.assert_allclose(
        [each.score for each in found], [each.score for each in wanted], atol=3e-5
    )


def test_tied_beams_and_a_bad_one():
    samplers, logits = [lk.Sampler(), lk.Sampler()], np.zeros((2, 3), np.float32)
    found = extend(samplers, put(logits), [0.0, 0.0], 4)
    assert [each[2:] for each in found] == [(0, 0), (0, 1), (0, 2), (1, 0)]
    logits[1, 1] = np.inf
    with pytest.raises(lk.LogitsError, match="row 1"):
        extend(samplers, put(logits), [0.0, 0.0], 4)


def test_explaining_a_row_on_the_device(device):
    row = torch.linspace(-3, 3, 300).bfloat16()
    row[-1] = torch.finfo(row.dtype).min
    sampler, mask = lk.Sampler(1, softcap=2.0, repetition_penalty=1.5), torch.arange(300) > 9
    for rows in row.to(device), lk.Rows.merged([row.to(device)] * 2, [1.5, -0.5]):
        found = sampler.explain(rows, mask=mask.to(device))
        assert [each.tokens for each in found.stages] == [299, 289, 289]
        assert found.picked.token == sampler.sample(rows, mask=mask.to(device))
