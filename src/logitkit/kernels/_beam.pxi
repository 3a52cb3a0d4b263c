# One step of beam search.
cimport numpy as cnp
from libc.stdint cimport int64_t

from logitkit.kernels cimport _c as c


def best_extensions(list chains, logits, list scores, k):
    """The k best (score, log-probability, beam, token) over all beams, or all that are finite.

    Each beam has a row, a score so far, and a chain with its history.
    """
    cdef Call call = open_batch(chains, logits, "raise")
    cdef Py_ssize_t row, count = len(chains)
    cdef int64_t wanted = integer(k, "k", 1, c.LK_MAX_VOCABULARY)
    cdef int64_t each = min(wanted, call.native.rows.width)
    cdef double *totals = <double *>call.allocate(count, sizeof(double))
    cdef c.lk_extension *found = <c.lk_extension *>call.allocate(
        count * each, sizeof(c.lk_extension)
    )
    if len(scores) != count:
        raise ValueError(f"scores must have one value per beam ({count}), got {len(scores)}")
    for row in range(count):
        totals[row] = real(scores[row], "scores")
    claim_all(call, chains)
    try:
        call.finish(c.lk_beam_step(call.start(), totals, each, found))
    finally:
        release_all(chains)
    return [
        (found[row].score, found[row].logprob, found[row].beam, found[row].token)
        for row in range(min(wanted, count * each))
        if found[row].token >= 0
    ]
