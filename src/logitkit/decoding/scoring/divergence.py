"""KL divergence between two models' rows."""

import numpy as np

from logitkit.decoding.scoring.result import Values
from logitkit.kernels import Rows, log_softmax

_LOGITS_AT_ONCE = 2**17


def kl_divergence(reference: Rows, model: Rows, vocab_size: int) -> Values:
    """KL(reference || model) for each row, over the first `vocab_size` tokens."""
    step = max(_LOGITS_AT_ONCE // vocab_size, 1)
    kl = np.empty(len(reference))
    for start in range(0, len(kl), step):
        part = slice(start, start + step)
        log_p, log_q = (
            log_softmax(rows[part], vocab_size=vocab_size)[:, :vocab_size]
            for rows in (reference, model)
        )
        p = np.exp(log_p)
        with np.errstate(invalid="ignore"):
            # q - p sums to 0. With it, the rounding of the two log-sum-exps cancels, which would
            # else drown the divergence of close models.
            terms = p * np.where(log_p == -np.inf, 0, log_p - log_q) + (np.exp(log_q) - p)
        kl[part] = terms.sum(axis=1, dtype=np.float64)
    kl[np.isnan(kl)] = np.inf  # The model rules out a token whose p underflows: 0 * inf.
    return np.maximum(kl, 0.0)
