# Verifying speculative drafts.
import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t

from logitkit.kernels cimport _c as c


def verify_chains(list chains, logits, tokens, bint by_ratio, draft_logits):
    """The tokens that each chain records, [chains, draft length + 1], padded with -1.

    If it raises, no chain has changed.
    """
    cdef Call call = open_call(logits, "raise")
    cdef cnp.ndarray drafted = np.array(tokens, np.int64, order="C"), q
    cdef Py_ssize_t row, count = len(chains)
    if drafted.ndim != 2 or drafted.shape[0] != count:
        raise ValueError(f"tokens must hold one draft per sampler, got shape {shape_of(drafted)}")
    cdef int64_t length = drafted.shape[1], width = call.native.rows.width
    if call.native.rows.count != count * (length + 1):
        raise ValueError(
            f"logits must have {length + 1} rows for each of {count} drafts of {length} tokens, "
            f"got shape {shape_of(call.logits)}"
        )
    cdef c.lk_buffer proposed
    cdef c.lk_drafts drafts = c.lk_drafts(
        sizeof(c.lk_drafts), length, <int64_t *>cnp.PyArray_DATA(drafted), by_ratio, NULL
    )
    if draft_logits is not None and length:
        q = borrow_logits(draft_logits, "draft_logits", &proposed.dtype)
        if q.shape[q.ndim - 1] != width or cnp.PyArray_SIZE(q) != count * length * width:
            raise ValueError(
                f"draft_logits must have a row of {width} for each of {count} x {length} draft "
                f"tokens, got shape {shape_of(q)}"
            )
        call.describe(&proposed, q)
        drafts.logits = &proposed
    cdef cnp.ndarray given = np.full((count, length + 1), -1, np.int64)
    cdef int64_t *results = <int64_t *>cnp.PyArray_DATA(given)
    cdef c.lk_sampler **of_rows = <c.lk_sampler **>call.allocate(count * (length + 1), 8)
    claim_all(call, chains)
    try:
        for row in range(count * (length + 1)):
            of_rows[row] = call.native.samplers[row // (length + 1)]
        call.native.samplers = of_rows
        call.finish(c.lk_verify(call.start(), &drafts, results))
    except BaseException:
        for row in range(count * (length + 1)):
            c.lk_sampler_rewind(of_rows[row], results[row] >= 0)
        raise
    finally:
        release_all(chains)
    for chain in chains:
        (<Chain>chain).report = None
    return given
