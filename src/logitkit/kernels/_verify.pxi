# Verifying speculative drafts.
import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda


cdef int read_proposal(Call call, object draft_logits, int64_t count, int64_t length,
                       c.lk_buffer *proposal) except -1:
    cdef cnp.ndarray q
    cdef int64_t width = call.native.rows.width
    if call.launch is None:
        q = borrow_logits(draft_logits, "draft_logits", &proposal.dtype)
    elif library_of(draft_logits) is None:
        raise TypeError("draft_logits must be on the logits' device")
    else:
        placed = call.launch.take(draft_logits, "draft_logits")
        q = placed_logits(placed, draft_logits, "draft_logits", &proposal.dtype)
    if q.shape[q.ndim - 1] != width or cnp.PyArray_SIZE(q) != count * length * width:
        raise ValueError(
            f"draft_logits must have a row of {width} for each of {count} x {length} draft "
            f"tokens, got shape {shape_of(q)}"
        )
    call.keep(q)
    return call.describe(proposal, q)


cdef object verify_on_device(Call call, list chains, object tokens, const c.lk_drafts *drafts):
    cdef Launch launch = call.launch
    if not launch.take_column(cuda.LK_COLUMN_target, tokens, "tokens", tuple(tokens.shape),
                              c.LK_INTEGER):
        launch.send_column(cuda.LK_COLUMN_target, tokens)
    launch.request.draft_length, launch.request.by_ratio = drafts.length, drafts.by_ratio
    launch.request.draft_logits = drafts.logits
    given = launch.tokens((len(chains), drafts.length + 1))
    launch_chains(call, chains, cuda.LK_OP_VERIFY)
    return given


def verify_chains(list chains, logits, tokens, bint by_ratio, draft_logits):
    """The tokens that each chain records, [chains, draft length + 1], padded with -1.

    If it raises, no chain has changed.
    """
    cdef Call call = open_call(logits, "raise")
    cdef Py_ssize_t row, count = len(chains)
    fit_all(call, chains)
    if tokens.ndim != 2 or len(tokens) != count:
        raise ValueError(f"tokens must hold one draft per sampler, got shape {tuple(tokens.shape)}")
    cdef int64_t length = tokens.shape[1]
    if call.native.rows.count != count * (length + 1):
        raise ValueError(
            f"logits must have {length + 1} rows for each of {count} drafts of {length} tokens, "
            f"got shape {shape_of(call.logits)}"
        )
    if call.launch is None or library_of(tokens) is None:
        tokens = np.array(tokens, np.int64, order="C")
    cdef c.lk_buffer proposal
    cdef c.lk_drafts drafts = c.lk_drafts(sizeof(c.lk_drafts), length, NULL, by_ratio, NULL)
    if draft_logits is not None and length:
        read_proposal(call, draft_logits, count, length, &proposal)
        drafts.logits = &proposal
    if call.launch is not None:
        return verify_on_device(call, chains, tokens, &drafts)
    drafts.tokens = <int64_t *>cnp.PyArray_DATA(tokens)
    cdef cnp.ndarray given = np.full((count, length + 1), -1, np.int64)
    cdef int64_t *results = <int64_t *>cnp.PyArray_DATA(given)
    claim_all(call, chains, length + 1)
    try:
        call.finish(c.lk_verify(call.start(), &drafts, results))
    except BaseException:
        for row in range(count * (length + 1)):
            c.lk_sampler_rewind(call.native.samplers[row], results[row] >= 0)
        raise
    finally:
        release_all(chains)
    for chain in chains:
        (<Chain>chain).last_report = None
    return given
