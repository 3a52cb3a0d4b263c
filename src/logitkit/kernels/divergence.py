"""The KL divergence between two softmaxes."""

from typing import Any

import numpy as np

from logitkit.checks import Errors, check_integer
from logitkit.kernels._arrays import like
from logitkit.kernels._gradient import differentiate
from logitkit.kernels._ops import filter_logits, statistics
from logitkit.kernels._rows import Rows, on_device
from logitkit.kernels.arrays import library_of
from logitkit.kernels.terms import make_terms


def kl_divergence(
    p_logits: Any,
    q_logits: Any,
    *,
    temperature: Any = 1.0,
    vocab_size: int | None = None,
    errors: Errors = "raise",
) -> Any:
    """KL(p || q) in nats, for the softmaxes p and q of each pair of rows. Neither is stored.

    The temperature divides both. The widths may differ if `vocab_size` says where both end.
    An infinite divergence gives `p_logits` a zero gradient.
    """
    found = divergence_and_sums(p_logits, q_logits, temperature, vocab_size, errors)[0]
    return float(found) if not found.ndim and not on_device(found) else like(p_logits, found)


def divergence_and_sums(
    p_logits: Any, q_logits: Any, temperature: Any, vocab_size: int | None, errors: Errors
) -> tuple[Any, Any, Any]:
    """Also gives the logsumexps of p and q. All three are NumPy arrays, or on the device."""
    p, q = _plain(p_logits, errors), _plain(q_logits, errors)
    if on_device(p) != on_device(q):
        raise ValueError("p_logits and q_logits must both be in CPU memory, or on one GPU")
    if p.shape[:-1] != q.shape[:-1] or (vocab_size is None and p.vocab_size != q.vocab_size):
        raise ValueError(
            "p_logits and q_logits must have one shape, unless vocab_size says where both end: "
            f"got {(*p.shape[:-1], p.vocab_size)} and {(*q.shape[:-1], q.vocab_size)}"
        )
    size = min(p.vocab_size, q.vocab_size)
    size = size if vocab_size is None else check_integer("vocab_size", vocab_size, 1, size)
    settings = {"temperature": temperature, "vocab_size": size, "errors": errors}
    sums = [statistics(x, **settings)[0] for x in (p, q)]
    sum_p, sum_q = sums if on_device(p) else map(np.asarray, sums)
    # q - p sums to 0. With it, the rounding of the two logsumexps cancels, which would else drown
    # the divergence of close models.
    terms = make_terms(
        sum_p, temperature=temperature, other_logsumexp=sum_q, of_p=-1, of_log=1, of_q=1
    )
    library = library_of(sum_p)
    found = library.empty_like(sum_p.reshape(-1))
    differentiate(p, terms, size, other=q, sums=found)
    found = library.where(library.isnan(sum_p + sum_q), np.nan, found.clip(0).reshape(sum_p.shape))
    return found, sum_p, sum_q


def _plain(logits: Any, errors: Errors) -> Rows:
    """The kernel reads one array for each side."""
    rows = logits if isinstance(logits, Rows) else Rows(logits)
    if rows.weights == (1.0,) and not rows.plausibility:
        return rows
    return Rows(filter_logits(rows, errors=errors), vocab_size=rows.vocab_size)
