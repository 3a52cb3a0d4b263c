"""The kernels of training: gradients, the sums of their terms, and products over a support."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from logitkit.kernels cimport _c as c
from logitkit.kernels._call cimport Call, open_call, open_on_device
from logitkit.kernels._cuda cimport lk_listed, lk_strided
from logitkit.kernels._dlpack cimport Tensor

cnp.import_array()


cdef extern from "api/private.h":
    enum:
        LK_TERM_COUNT

    ctypedef struct lk_term:
        const char *data
        int64_t stride
        double value

    ctypedef struct lk_gradient:
        lk_strided logits, other, upstream, offsets, out
        double *sums
        lk_term terms[LK_TERM_COUNT]
        int64_t count, inner, width, first_id

    c.lk_status lk_differentiate(c.lk_call *, const lk_gradient *) noexcept nogil


cdef Call open_beside(Call call, object array):
    cdef Call own = open_call(array, "raise")
    call.keep(own)
    if (own.launch is None) != (call.launch is None) or (
            own.launch is not None and own.launch.context.device != call.launch.context.device):
        raise ValueError("both arrays of logits must be in CPU memory, or on one GPU")
    return own


cdef lk_strided strided(Call call, object array, int64_t width) except *:
    cdef lk_strided found = lk_strided(NULL, [0, 0, 0], c.LK_FLOAT32)
    if array is None:
        return found
    cdef Call own = open_beside(call, array)
    cdef cnp.ndarray view = own.logits
    if (own.batch_shape() != call.batch_shape() or own.native.rows.width < width
            or own.native.rows.buffer_count > 1):
        raise ValueError("the arrays of a gradient must be alike")
    found.data, found.dtype = <char *>cnp.PyArray_DATA(view), own.native.rows.buffers[0].dtype
    found.strides[2] = view.strides[view.ndim - 1]
    if view.ndim > 1:
        found.strides[1] = view.strides[view.ndim - 2]
    cdef int64_t axis, count = 1
    for axis in range(view.ndim - 3, -1, -1):
        if count == 1:
            found.strides[0] = view.strides[axis]
        elif view.shape[axis] > 1 and view.strides[axis] != count * found.strides[0]:
            raise ValueError("logits must be evenly spaced along all axes but their last two")
        count *= view.shape[axis]
    return found


cdef lk_term term_of(Call call, object value) except *:
    if isinstance(value, (int, float)):
        return lk_term(NULL, 0, value)
    cdef Call own = open_beside(call, value)
    if (own.buffer.dtype != c.LK_FLOAT64 or own.logits.ndim != 1
            or not cnp.PyArray_ISALIGNED(own.logits)
            or own.native.rows.width != call.native.rows.count):
        raise ValueError("a gradient's terms need a float64 for each row")
    return lk_term(<char *>cnp.PyArray_DATA(own.logits), own.buffer.token_stride, 0)


def differentiate(logits, terms, int64_t width, *, out=None, sums=None, other=None, upstream=None,
                  offsets=None, int64_t first_id=0):
    """Fills `out` or `sums` from the first `width` columns, as lk_gradient describes it."""
    cdef Call call = open_call(logits, "raise")
    cdef lk_gradient job
    job.count, job.width, job.first_id = call.native.rows.count, width, first_id
    if not job.count:
        return
    job.inner = call.logits.shape[call.logits.ndim - 2] if call.logits.ndim > 1 else 1
    job.logits, job.other = strided(call, logits, width), strided(call, other, width)
    job.upstream, job.offsets = strided(call, upstream, width), strided(call, offsets, width)
    job.out = strided(call, out, width)
    job.sums = <double *>term_of(call, sums).data if out is None else NULL
    for i in range(LK_TERM_COUNT):
        job.terms[i] = term_of(call, terms[i])
    cdef c.lk_status status
    with nogil:
        status = lk_differentiate(&call.native, &job)
    call.finish(status)


cdef lk_strided on_device(Call call, object array) except *:
    cdef Tensor tensor = call.launch.borrow(array, "a head's arrays")
    cdef cnp.ndarray view = tensor.view
    cdef lk_strided found = lk_strided(<char *>cnp.PyArray_DATA(view), [0, 0, 0], tensor.dtype)
    found.strides[1], found.strides[2] = view.strides[0], view.strides[view.ndim - 1]
    return found


def multiply_listed(matrix, ids, factors, out, starts=None):
    """As lk_listed describes it, on a GPU. `ids`, `starts` and `out` are contiguous."""
    if 0 in out.shape:
        return
    cdef Call call = open_on_device(matrix)
    cdef lk_listed job
    job.matrix, job.out = on_device(call, matrix), on_device(call, out)
    job.factors, job.ids = on_device(call, factors), <int64_t *>on_device(call, ids).data
    job.starts = NULL if starts is None else <int64_t *>on_device(call, starts).data
    job.count, job.k = out.shape
    job.features = matrix.shape[1]
    call.finish(call.launch.context.backend.multiply_listed(&call.native, &job))
