"""Verifying 8 positions with top-p, beside a vectorised ratio rule in torch."""

import numpy as np
import peers
import pytest
import torch
from rows import rows_of

import logitkit as lk

TOP_P = 0.95


def torch_ratio_rule(logits, q, tokens):
    ordered, ids = logits.softmax(-1).sort(descending=True)
    ordered.masked_fill_(ordered.cumsum(-1) - ordered >= TOP_P, 0)
    p = torch.zeros_like(ordered).scatter_(1, ids, ordered / ordered.sum(-1, keepdim=True))
    at = torch.arange(len(tokens))
    accepted = int((torch.rand(len(tokens)) * q[at, tokens] < p[at, tokens]).cumprod(0).sum())
    last = p[accepted] if accepted == len(tokens) else (p[accepted] - q[accepted]).clamp_(min=0)
    return torch.multinomial(last, 1)


@pytest.mark.parametrize("rule", ["coupled", "ratio"])
def test_8_positions(race, rule):
    """The drafts are all accepted, which is the most work for logitkit."""
    rows, sampler, drafter = rows_of("real", 151_936), lk.Sampler(1, top_p=TOP_P), {}
    x, q_logits = rows[:8].copy(), rows[:7].copy()

    def refresh(first):
        np.copyto(x, rows[first : first + 8])
        lk.filter_logits(x[:7], top_p=TOP_P, out=q_logits)
        twin = sampler.copy()
        drafter["tokens"] = [twin.sample(row) for row in x[:7]]
        drafter["q"], drafter["ids"] = (
            torch.tensor(q_logits).softmax(-1),
            torch.tensor(drafter["tokens"]),
        )

    options = {"rule": rule, "draft_logits": q_logits if rule == "ratio" else None}
    contenders = {
        "logitkit": lambda: sampler.rewind(
            len(lk.verify(sampler, x, drafter["tokens"], **options))
        ),
        "torch": lambda: torch_ratio_rule(peers.tensor_of(x), drafter["q"], drafter["ids"]),
        "read": peers.plain_read(x),
    }
    race(
        contenders, [lambda first=first: refresh(first) for first in range(0, 32, 8)], {"torch": 20}
    )
