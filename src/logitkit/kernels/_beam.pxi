# One step of beam search.
import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda


cdef tuple extend_on_device(Call call, list chains, cnp.ndarray scores, int64_t count):
    cdef Launch launch = call.launch
    cdef tuple shape = (count,)
    launch.send_column(cuda.LK_COLUMN_score, scores)
    launch.request.k = count
    found = (
        launch.numbers(shape), launch.top_values(shape, True), launch.ranks(shape),
        launch.tokens(shape),
    )
    launch_chains(call, chains, cuda.LK_OP_BEAM)
    return found


def best_extensions(list chains, logits, list scores, k):
    """The k best (score, log-probability, beam, token) over all beams, or all that are finite.

    Each beam has a row, a score so far, and a chain with its history. On a device, the result is
    those four as arrays, padded with -1; a refused row makes every score NaN, and is every beam.
    """
    cdef Call call = open_batch(chains, logits, "raise")
    cdef Py_ssize_t row, count = len(chains)
    cdef int64_t wanted = integer(k, "k", 1, c.LK_MAX_VOCABULARY)
    cdef int64_t each = min(wanted, call.native.rows.width)
    if len(scores) != count:
        raise ValueError(f"scores must have one value per beam ({count}), got {len(scores)}")
    cdef cnp.ndarray so_far = np.array([real(score, "scores") for score in scores], np.float64)
    if call.launch is not None:
        return extend_on_device(call, chains, so_far, min(wanted, count * each))
    cdef double *totals = <double *>cnp.PyArray_DATA(so_far)
    cdef c.lk_extension *found = <c.lk_extension *>call.allocate(
        count * each, sizeof(c.lk_extension)
    )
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
