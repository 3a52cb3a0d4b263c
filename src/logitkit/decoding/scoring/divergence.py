"""KL divergence between two models' rows."""

import numpy as np

from logitkit.decoding.arrays import check_same_side
from logitkit.decoding.scoring.result import Values
from logitkit.kernels import Rows, log_softmax, on_device, to_host
from logitkit.kernels.arrays import library_of

_LOGITS_AT_ONCE = 2**17
_LOGITS_AT_ONCE_ON_DEVICE = 2**23


def kl_divergence(reference: Rows, model: Rows, vocab_size: int) -> Values:
    """KL(reference || model) for each row, over the first `vocab_size` tokens."""
    check_same_side("a comparison", [("the reference", reference), ("the model", model)])
    at_once = _LOGITS_AT_ONCE_ON_DEVICE if on_device(model) else _LOGITS_AT_ONCE
    step = max(at_once // vocab_size, 1)
    kl = np.empty(len(reference))
    for start in range(0, len(kl), step):
        part = slice(start, start + step)
        log_p, log_q = (
            log_softmax(rows[part], vocab_size=vocab_size)[:, :vocab_size]
            for rows in (reference, model)
        )
        library = library_of(log_p)
        p = library.exp(log_p)
        with np.errstate(invalid="ignore"):
            # q - p sums to 0. With it, the rounding of the two log-sum-exps cancels, which would
            # else drown the divergence of close models.
            terms = p * library.where(log_p == -np.inf, 0, log_p - log_q) + (library.exp(log_q) - p)
        kl[part] = to_host(terms.sum(axis=1, dtype=library.float64))
    kl[np.isnan(kl)] = np.inf  # The model rules out a token whose p underflows: 0 * inf.
    return np.maximum(kl, 0.0)
