"""KL divergence between two models' rows."""

import numpy as np

from logitkit.decoding.arrays import check_same_side
from logitkit.decoding.scoring.result import Values
from logitkit.kernels import Rows, to_host
from logitkit.kernels.divergence import kl_divergence

# The rows of a fusion are written out first.
_LOGITS_AT_ONCE = 2**23


def divergences(reference: Rows, model: Rows, vocab_size: int) -> Values:
    """KL(reference || model) for each row, over the first `vocab_size` tokens."""
    check_same_side("a comparison", [("the reference", reference), ("the model", model)])
    step, kl = max(_LOGITS_AT_ONCE // vocab_size, 1), np.empty(len(reference))
    for start in range(0, len(kl), step):
        part = slice(start, start + step)
        kl[part] = to_host(kl_divergence(reference[part], model[part], vocab_size=vocab_size))
    return kl
