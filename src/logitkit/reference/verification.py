"""Verifying one draft."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitkit.reference import contract, functions, stages
from logitkit.reference.noise import BONUS_USE, RATIO_USE, RESIDUAL_USE, TOKEN_USE
from logitkit.reference.sampler import Sampler


def verify(
    sampler: Sampler,
    logits: NDArray[Any],
    tokens: Sequence[int],
    *,
    rule: str = "coupled",
    draft_logits: NDArray[Any] | None = None,
) -> list[int]:
    given: list[int] = []
    for position, drafted in enumerate([*tokens, -1]):
        with np.errstate(all="ignore"):
            row, temperature, logprobs = sampler.distribution(logits[position])
            if rule == "coupled" or drafted < 0:
                token = sampler.gumbel_max(
                    row, temperature, TOKEN_USE if rule == "coupled" else BONUS_USE
                )
            else:
                p, q = np.zeros((2, len(row.y)))
                p[row.ranked], q[drafted] = np.exp(stages.log_probabilities(row, temperature)), 1
                if draft_logits is not None:
                    q = np.exp(functions.log_softmax(draft_logits[position]))
                token = drafted
                if not sampler.uniform(RATIO_USE) * q[drafted] < p[drafted]:
                    token = sampler.gumbel_max(
                        contract.read(np.log(np.maximum(p - q, 0))), 1, RESIDUAL_USE
                    )
        sampler.record(token, logprobs)
        given.append(token)
        if token != drafted or token in sampler.settings.end_tokens:
            break
    return given
