"""Each decoding method on a device, against the CPU's kernels on the same logits."""

import numpy as np
import pytest
from gpu.engines import OnHost, load, model_on, near, spoil

import logitkit as lk

PROMPT = [1, 40, 41, 42, 40, 41]
RUN = {"seed": 3, "max_tokens": 10, "min_tokens": 10, "top_k": 5, "repetition_penalty": 1.2}


@pytest.fixture
def model(device):
    return model_on(device)


def on_both(method, *models):
    return method(*map(load, models)), method(*(load(each, OnHost) for each in models))


@pytest.mark.parametrize("final", [False, True])
def test_logprobs(model, final):
    options = RUN | {"n": 2, "logprobs": 3, "final_logprobs": final}
    ours, cpus = on_both(lambda engine: lk.generate(engine, PROMPT, **options), model)
    assert ours == cpus
    assert len(ours[1].logprobs) == 10
    for found, wanted in zip(ours[1].logprobs, cpus[1].logprobs, strict=True):
        assert (found.token, found.rank, found.top_ids) == (
            wanted.token,
            wanted.rank,
            wanted.top_ids,
        )
        assert found.logprob == pytest.approx(wanted.logprob, abs=1e-4)


def test_processors_are_refused(model):
    with pytest.raises(NotImplementedError, match="processors"):
        lk.generate(load(model), PROMPT, processors=[lambda tokens, logits: None])


@pytest.mark.parametrize("rule", ["coupled", "ratio"])
@pytest.mark.parametrize("by_lookup", [False, True])
def test_drafts(model, rule, by_lookup):
    def drafted(target, draft):
        options = {"draft": "lookup" if by_lookup else draft, "draft_rule": rule, "draft_length": 3}
        return lk.generate(target, PROMPT, **options, **RUN)

    ours, cpus = on_both(drafted, model, near(model))
    assert (ours, ours.drafting) == (cpus, cpus.drafting)
    assert ours.drafting.rejections
    assert by_lookup or ours.drafting.accepted


@pytest.mark.parametrize("rule", ["coupled", "ratio"])
def test_a_bad_row_ends_a_draft_but_raises_in_the_target(model, rule):
    target, draft = load(model), load(other := near(model))
    options = RUN | {"draft": draft, "draft_rule": rule, "draft_length": 3}
    spoil(other, after=2)
    result = lk.generate(target, PROMPT, **options)
    assert (len(result.tokens), result.drafting.proposed) == (10, 2)
    spoil(model, after=0)
    with pytest.raises(lk.LogitsError):
        lk.generate(target, PROMPT, **options | {"draft": "lookup"})


def test_beam_search(model):
    options = {"max_tokens": 4, "repetition_penalty": 1.3, "history": True}
    ours, cpus = on_both(lambda engine: lk.beam_search(engine, PROMPT, 3, **options), model)
    assert [each.tokens for each in ours] == [each.tokens for each in cpus]
    assert [each.score for each in ours] == pytest.approx([each.score for each in cpus], abs=1e-4)
    np.testing.assert_array_equal(ours[0].logits_history, cpus[0].logits_history)


def test_score(model):
    def score(engine, reference):
        return lk.score(engine, list(range(30, 50)), PROMPT, top=3, against=reference)

    ours, cpus = on_both(score, model, near(model))
    np.testing.assert_array_equal(ours.ranks, cpus.ranks)
    np.testing.assert_array_equal(ours.top_ids, cpus.top_ids)
    np.testing.assert_allclose(ours.nll, cpus.nll, atol=1e-4)
    np.testing.assert_allclose(ours.comparison.kl, cpus.comparison.kl, atol=1e-5)


def test_score_names_the_position_of_a_bad_row(model):
    engines = load(model), load(model, OnHost)
    spoil(model, after=0, rows=3)
    for engine in engines:
        with pytest.raises(lk.LogitsError, match="row 4"):
            lk.score(engine, list(range(30, 40)))


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "probs"}, {"weights": [1.5, -0.5], "prompts": [None, [1, 9]]}],
    ids=["logits", "probs", "guided"],
)
def test_fusion(model, options):
    def run(*engines):
        fused = lk.fuse(engines, **options)
        return lk.generate(fused, PROMPT, **RUN), lk.score(fused, [30, 31, 32], PROMPT).nll

    (text, nll), (cpu_text, cpu_nll) = on_both(run, model, near(model))
    assert text == cpu_text
    np.testing.assert_allclose(nll, cpu_nll, atol=1e-4)


def test_a_fusion_drops_a_member_with_a_bad_row(model):
    fused = lk.fuse([load(model), load(other := near(model))], fallback=True)
    spoil(other, after=2)
    result = lk.generate(fused, PROMPT, **RUN)
    assert len(result.tokens) == 10
    assert "LogitsError" in result.fallbacks[0]


def test_logits_never_cross_to_the_other_side(model):
    here, there = load(model), load(model, OnHost)
    drafting = {"draft": there, "draft_length": 2}
    for call in (
        lambda: lk.generate(lk.fuse([here, there]), PROMPT, **RUN),
        lambda: lk.score(here, PROMPT, against=there),
        lambda: lk.generate(here, PROMPT, draft_rule="ratio", **drafting, **RUN),
    ):
        with pytest.raises(ValueError, match="needs all logits in one place"):
            call()
    assert lk.generate(here, PROMPT, **drafting, **RUN).drafting.accepted


def test_gate(model):
    options = {"prompt": PROMPT, "max_tokens": 12}
    assert (
        lk.gate(load(model), load(near(model)), "same", **options).checks["same"].verdict == "pass"
    )


def test_the_gate_reads_rows_to_explain_a_failure(model):
    def favour_a_token_in_batches(_layer, _inputs, logits):
        logits[..., 7] += 50 * (logits[..., 7].numel() > 1)

    engine, draft = load(model), load(near(model))
    model.lm_head.register_forward_hook(favour_a_token_in_batches)
    check = lk.gate(engine, draft, "t0", prompt=PROMPT, max_tokens=4).checks["t0"]
    assert (check.verdict, check.logit_difference) == ("fail", pytest.approx(50, abs=0.01))


def test_invariance_is_measured(model):
    model.lm_head.register_forward_hook(lambda _layer, _inputs, logits: logits + 1e-5 * len(logits))
    with pytest.warns(RuntimeWarning, match="not invariant"):
        assert not load(model, invariant=True).invariant


def test_constraints(model):
    def constrained(engine):
        form = {"json_schema": {"type": "array", "items": {"enum": [1, "ab", None]}, "maxItems": 3}}
        return [
            *lk.generate(engine, PROMPT, n=2, seed=1, repetition_penalty=1.5, **form),
            lk.generate(engine, PROMPT, seed=2, draft="lookup", draft_length=2, **form),
            *lk.beam_search(engine, PROMPT, 3, **form),
        ]

    ours, cpus = on_both(constrained, model)
    assert [each.tokens for each in ours] == [each.tokens for each in cpus]
    assert all(isinstance(each.parsed, list) for each in ours)


def test_a_mixed_batch_that_waits_for_slots(model):
    extras = [{}, {"n": 2}, {"logprobs": 1}, {"draft": "lookup", "draft_length": 2}, {"top_p": 0.5}]
    requests = [lk.Request([*PROMPT, 50 + i], **extras[i % 5]) for i in range(9)]
    requests += [
        lk.Request(PROMPT, regex="[a-h]+"),
        lk.Request(PROMPT, processors=[lambda *_: None]),
    ]
    cpus = lk.generate(load(model, OnHost, max_sequences=4), requests, **RUN)
    with pytest.warns(RuntimeWarning, match="1 of 11 prompts failed.*processors"):
        ours = lk.generate(load(model, max_sequences=4), requests, **RUN)
    assert ours[:-1] == cpus[:-1]


def test_scores_after_several_contexts(model):
    texts, contexts = [[60], [61, 62], [63, 64, 65]] * 2, [PROMPT] * 3 + [PROMPT[:4]] * 3
    ours, cpus = on_both(lambda engine: lk.score(engine, texts, contexts=contexts), model)
    assert [each.logprob for each in ours] == pytest.approx(
        [each.logprob for each in cpus], abs=1e-3
    )
