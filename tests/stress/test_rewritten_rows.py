"""Logits and masks that change during a call give an error or ids that exist."""

import itertools
import os
from functools import partial

import numpy as np
import pytest
from stress.racing import meanwhile
from support.isas import each_isa

import logitkit as lk
from logitkit.kernels import report_tokens
from logitkit.sampler.beams import extend

ROUNDS = int(os.environ.get("LOGITKIT_REWRITES", 3))
WIDTH = 2**14 + 37  # Enough for a call to release the GIL.
CUTS = [{}, {"top_k": 40}, {"top_k": 9000, "top_p": 0.9}, {"top_p": 0.5}, {"min_p": 0.01}]
STAGES = [
    *CUTS,
    {"temperature": 0},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "top_k": 5},
    {"dry_multiplier": 1.0, "no_repeat_ngram_size": 4, "banned_sequences": [[1, 2]]},
    {"top_n_sigma": 1.0},
    {"top_h": 0.5},
    {"typical_p": 0.5},
    {"epsilon_cutoff": 0.001},
    {"eta_cutoff": 0.001},
    {"xtc_probability": 1.0, "xtc_threshold": 0.001},
    {"top_p": 0.1, "min_p": 0.9, "min_keep": 50},
    {"dynatemp_range": 0.5},
    {"mirostat": 1},
    {"mirostat": 2},
    {"adaptive_target": 0.3},
    {"top_k": 50, "repetition_penalty": 1.3, "order": ["top_k", "penalties"]},
]


def kernels(x, mask):
    """Calls that give token ids, and calls that give anything else."""
    ids, others = [], []
    merged = lk.Rows.merged([x, x[::-1]], [1.5, -0.5], plausibility=0.1)
    for rows, given in (x, {}), (x, {"mask": mask, "softcap": 9.0}), (merged, {}):
        ids += [partial(lk.sample, rows, **cuts, **given) for cuts in CUTS]
        ids += [partial(lk.sample, rows, draw=0.7, **cuts, **given) for cuts in CUTS]
        ids += [partial(lk.argmax, rows, logit_bias={3: 1.0}, **given)]
        for top, k in itertools.product((lk.top_k, lk.top_logprobs), (5, 5000)):
            call = partial(top, rows, k, **given)
            ids.append(lambda call=call: (found := call()[0])[found != -1])
        others += [partial(lk.filter_logits, rows, **cuts, **given) for cuts in CUTS]
        others += [partial(f, rows, **given) for f in (lk.logsumexp, lk.entropy, lk.log_softmax)]
        others += [partial(lk.nll, rows, [1, 2], **given), partial(report_tokens, rows, [1, 2], 3)]
    others += [partial(lk.merge, [x, x], mode=mode) for mode in ("logits", "probs")]
    return ids, [*others, partial(lk.softcap, x, 5.0)]


def stages(x, mask):
    ids, others = [], []

    def sampler(**settings):
        made = lk.Sampler(1, **settings)
        made.reset([1, 2, 3, 1, 2, 3, 1])
        return made

    for settings in STAGES:
        one, reporting = sampler(**settings), sampler(logprobs=3, final_logprobs=True, **settings)
        ids += [
            partial(one.sample, x[0]),
            partial(one.sample, x[0], mask=mask, draw=0.7),
            partial(one.sample, x[0], allowed=lambda ids: mask if ids is None else mask[ids]),
            partial(lk.sample_batch, [reporting, sampler(logprobs=3, **settings)], x),
            partial(lk.verify, one, x, [1]),
            partial(lk.verify, one, x, [1], rule="ratio", draft_logits=x[1:]),
        ]
        others.append(partial(one.filter_logits, x[0]))
    for cuts in CUTS:
        step = partial(extend, [sampler(**cuts), sampler(**cuts)], x, [0.0, -1.0], 4)
        ids.append(lambda step=step: [each.token for each in step()])
    return ids, others


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
@pytest.mark.parametrize("calls", [kernels, stages])
def test_every_call(calls, dtype, restless):
    random = np.random.default_rng(0)
    normal = random.normal(size=(4, 2, WIDTH)).astype(dtype)
    x, mask = normal[0].copy(), np.ones(WIDTH, bool)
    most = np.finfo(dtype).max
    odd = [np.nan, np.inf, -np.inf, most, -most, 0, normal[1] * 50, normal[2] - 500]
    contents = [each for i, value in enumerate(odd) for each in (value, normal[i % 4])]
    masks = itertools.cycle([False, True, random.random(WIDTH) < 0.5, True, True])

    def rewrite():
        for value in contents:
            x[:] = value
            mask[:] = next(masks)

    ids, others = calls(x, mask)
    answers = 0
    with meanwhile(rewrite):
        for _ in each_isa():
            for call in (ids + others) * ROUNDS:
                try:
                    found = call()
                except ValueError as error:
                    if not isinstance(error, lk.LogitsError) and "not finite" not in str(error):
                        raise
                else:
                    assert call in others or (np.clip(found, 0, WIDTH - 1) == found).all()
                    answers += 1
    assert answers
