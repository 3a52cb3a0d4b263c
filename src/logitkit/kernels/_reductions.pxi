# The kernels that give one number a row.
import numpy as np

cimport numpy as cnp
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda


ctypedef c.lk_status (*reduction)(c.lk_call *, double *) noexcept nogil


cdef object launch_numbers(Call call, cuda.lk_operation operation):
    numbers = call.launch.numbers(call.batch_shape())
    call.launch.run(call, operation)
    return numbers


cdef object reduce_rows(Call call, reduction kernel, cuda.lk_operation operation):
    cdef double value
    if call.launch is not None:
        return launch_numbers(call, operation)
    if call.is_single():
        call.finish(kernel(call.start(), &value))
        return value
    cdef cnp.ndarray values = call.new_result(cnp.NPY_FLOAT64)
    call.finish(kernel(call.start(), <double *>cnp.PyArray_DATA(values)))
    return call.deliver(values)


def logsumexp(logits, *, temperature=1.0, softcap=None, logit_bias=None, mask=None,
              vocab_size=None, errors="raise"):
    """ln sum exp(y / temperature) of each row: a float, or a float64 array for a batch."""
    return reduce_rows(
        open_tempered(logits, temperature, softcap, logit_bias, mask, vocab_size, errors),
        c.lk_logsumexp, cuda.LK_OP_LOGSUMEXP,
    )


def entropy(logits, *, temperature=1.0, softcap=None, logit_bias=None, mask=None, vocab_size=None,
            errors="raise"):
    """The entropy of each row's softmax, in nats."""
    return reduce_rows(
        open_tempered(logits, temperature, softcap, logit_bias, mask, vocab_size, errors),
        c.lk_entropy, cuda.LK_OP_ENTROPY,
    )


cdef int check_target_shape(Call call, object targets) except -1:
    if tuple(targets.shape) != call.batch_shape():
        raise ValueError(
            f"targets must have one id per row, shape {call.batch_shape()}, "
            f"got shape {tuple(targets.shape)}"
        )
    return 0


cdef int launch_with_targets(Call call, object targets) except -1:
    if not call.takes_column(cuda.LK_COLUMN_target, targets, "targets", c.LK_INTEGER):
        return call.launch.send_column(cuda.LK_COLUMN_target, target_ids(call, targets))
    return check_target_shape(call, targets)


cdef cnp.ndarray target_ids(Call call, object targets):
    cdef cnp.ndarray array = as_numpy(targets, "targets")
    check_target_shape(call, array)
    if cnp.PyArray_ISSIGNED(array):
        return np.array(array, np.int64, order="C")  # a copy, which no other thread can rewrite
    return np.array(
        [integer(one, "targets", INT64_MIN, INT64_MAX) for one in array.ravel().tolist()], np.int64
    )


def nll(logits, targets, *, temperature=1.0, softcap=None, logit_bias=None, mask=None,
        vocab_size=None, ignore_index=-100, errors="raise"):
    """The negative log-probability of each row's target.

    A row whose target is `ignore_index` is not read and gives 0.
    """
    cdef Call call = open_tempered(
        logits, temperature, softcap, logit_bias, mask, vocab_size, errors
    )
    cdef int64_t target, ignored = integer(ignore_index, "ignore_index", INT64_MIN, INT64_MAX)
    cdef double value
    if call.launch is not None:
        launch_with_targets(call, targets)
        call.launch.request.ignore_index = ignored
        return launch_numbers(call, cuda.LK_OP_NLL)
    if call.is_single():
        target = integer(targets, "targets", INT64_MIN, INT64_MAX)
        call.finish(c.lk_nll(call.start(), &target, ignored, &value))
        return value
    cdef cnp.ndarray ids = target_ids(call, targets), values = call.new_result(cnp.NPY_FLOAT64)
    call.finish(c.lk_nll(
        call.start(), <int64_t *>cnp.PyArray_DATA(ids), ignored, <double *>cnp.PyArray_DATA(values)
    ))
    return call.deliver(values)


def report_tokens(logits, targets, n=0, *, temperature=1.0, softcap=None, vocab_size=None,
                  errors="raise"):
    """(log-probabilities, ranks, top ids, top log-probabilities) for each row's target.

    Ranks start at 1; a target at -inf has rank -1. All four are NumPy arrays, or on the device.
    """
    cdef Call call = open_tempered(logits, temperature, softcap, None, None, vocab_size, errors)
    cdef int64_t row, count = call.native.rows.count, k = integer(n, "n", 0, call.native.rows.width)
    if call.launch is not None:
        launch_with_targets(call, targets)
        found = call.launch.report(call.batch_shape(), k)
        call.launch.run(call, cuda.LK_OP_REPORT)
        return found
    cdef cnp.ndarray ids = target_ids(call, targets)
    cdef cnp.ndarray logprobs = call.new_result(cnp.NPY_FLOAT64)
    cdef cnp.ndarray ranks = call.new_result(cnp.NPY_INT64)
    cdef cnp.ndarray top_ids = call.new_result(cnp.NPY_INT64, k)
    cdef cnp.ndarray top_values = call.new_result(cnp.NPY_FLOAT64, k)
    cdef c.lk_report *reports = <c.lk_report *>call.allocate(count, sizeof(c.lk_report))
    for row in range(count):
        reports[row].k = k
        reports[row].ids = <int64_t *>cnp.PyArray_DATA(top_ids) + row * k
        reports[row].values = <double *>cnp.PyArray_DATA(top_values) + row * k
    call.finish(c.lk_report_tokens(call.start(), <int64_t *>cnp.PyArray_DATA(ids), reports))
    for row in range(count):
        (<double *>cnp.PyArray_DATA(logprobs))[row] = reports[row].logprob
        (<int64_t *>cnp.PyArray_DATA(ranks))[row] = reports[row].rank
    return logprobs, ranks, top_ids, top_values
