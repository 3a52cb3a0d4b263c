"""The kernel that gives gradients, or the sums of their terms."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from logitkit.kernels cimport _c as c
from logitkit.kernels._call cimport Call, open_call

cnp.import_array()


cdef extern from "api/training.h":
    ctypedef struct lk_terms:
        pass

    ctypedef struct lk_strided:
        char *data
        int64_t strides[3]
        c.lk_dtype dtype

    ctypedef struct lk_gradient:
        lk_strided logits, other, upstream, offsets, out
        double *sums
        const lk_terms *terms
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


cdef double *doubles(Call call, object array, int64_t each) except NULL:
    cdef Call own = open_beside(call, array)
    if (own.buffer.dtype != c.LK_FLOAT64 or not cnp.PyArray_IS_C_CONTIGUOUS(own.logits)
            or cnp.PyArray_SIZE(own.logits) != each * call.native.rows.count):
        raise ValueError(f"each row of a gradient needs {each} contiguous float64")
    return <double *>cnp.PyArray_DATA(own.logits)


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
    job.sums = doubles(call, sums, 1) if out is None else NULL
    job.terms = <lk_terms *>doubles(call, terms, sizeof(lk_terms) // 8)
    cdef c.lk_status status
    with nogil:
        status = lk_differentiate(&call.native, &job)
    call.finish(status)
