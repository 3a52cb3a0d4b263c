"""Allocating a call's results, on the device of its logits.

Each `address` is that of a pointer, which is set to the new array's data.
"""

import numpy as np

from cpython.buffer cimport PyObject_CheckBuffer

from logitkit.kernels._arrays cimport device_library, is_native_float, lay_out, shape_of
from logitkit.kernels._dlpack cimport Tensor, host_tensor

cnp.import_array()

cdef dict DTYPE_NAMES = {
    cnp.NPY_INT64: "int64", cnp.NPY_FLOAT32: "float32", cnp.NPY_FLOAT64: "float64"
}

cdef enum Overlap:
    APART
    SAME
    PARTIAL


cdef object new_array(Call call, tuple shape, int number, void *address):
    if call.launch is not None:
        return call.launch.empty(shape, DTYPE_NAMES[number], <void **>address)
    cdef cnp.npy_intp lengths[64]
    for axis in range(len(shape)):
        lengths[axis] = shape[axis]
    return with_address(cnp.PyArray_EMPTY(len(shape), lengths, number, 0), address)


cdef object new_result(Call call, int number, void *address, cnp.npy_intp last=-1):
    """An array with a value, or `last` values, for each row."""
    if call.launch is not None:
        return new_array(call, call.batch_shape() + (last,) * (last >= 0), number, address)
    cdef cnp.npy_intp shape[64]
    cdef int axis, ndim = call.logits.ndim
    for axis in range(ndim):
        shape[axis] = call.logits.shape[axis]
    shape[ndim - 1] = last
    return with_address(cnp.PyArray_EMPTY(ndim - (last < 0), shape, number, 0), address)


cdef object new_scalar(Call call, int number, void *address):
    """0-d on a device. On the CPU it is None, and the caller reads the pointer."""
    if call.launch is not None:
        return new_array(call, (), number, address)
    (<void **>address)[0] = call.allocate(1, 8)
    return None


cdef tuple new_reports(Call call, tuple batch, int64_t k, cuda.lk_results *out):
    """(log-probabilities, ranks, top ids, top log-probabilities)"""
    out.k, out.top_dtype = k, c.LK_FLOAT64
    return (
        new_array(call, batch, cnp.NPY_FLOAT64, &out.numbers),
        new_array(call, batch, cnp.NPY_INT64, &out.ranks),
        new_array(call, (*batch, k), cnp.NPY_INT64, &out.top_ids),
        new_array(call, (*batch, k), cnp.NPY_FLOAT64, &out.top_values),
    )


cdef inline cnp.ndarray with_address(cnp.ndarray array, void *address):
    (<void **>address)[0] = cnp.PyArray_DATA(array)
    return array


cdef bint is_wide(Call call) noexcept:
    cdef int64_t i
    for i in range(call.native.rows.buffer_count):
        if call.native.rows.buffers[i].dtype == c.LK_FLOAT64:
            return True
    return False


cdef tuple top_tokens(Call call, int64_t k, bint as_logprobs):
    cdef c.lk_dtype dtype = c.LK_FLOAT64 if is_wide(call) else c.LK_FLOAT32
    cdef int64_t *ids
    cdef void *values
    top_ids = new_result(call, cnp.NPY_INT64, &ids, k)
    top_values = new_result(call, number_of(dtype), &values, k)
    call.finish(c.lk_top_tokens(call.start(), k, as_logprobs, ids, values, dtype))
    return deliver(call, top_ids), deliver(call, top_values)


cdef inline int number_of(c.lk_dtype dtype) noexcept:
    return cnp.NPY_FLOAT64 if dtype == c.LK_FLOAT64 else cnp.NPY_FLOAT32


cdef cnp.ndarray borrow_out(Call call, object out, c.lk_dtype wanted):
    cdef c.lk_dtype dtype = c.LK_FLOAT16
    cdef cnp.ndarray array = None
    cdef Tensor tensor = None
    if getattr(out, "requires_grad", False):
        raise ValueError("out must not require grad: autograd would not see the write")
    if call.launch is not None:
        if device_library(out) is not call.launch.library:
            raise TypeError(f"out must be like the logits, on their device, got {type(out)}")
        tensor = call.launch.borrow(out, "out")
    elif isinstance(out, cnp.ndarray):
        array = out
    elif hasattr(type(out), "__dlpack__"):
        tensor = host_tensor(out, "out")
    elif PyObject_CheckBuffer(out):
        array = np.asarray(memoryview(out))
    if tensor is not None and tensor.is_float:
        array = tensor.view
    if array is None or not is_native_float(array, &dtype) or dtype != wanted:
        raise TypeError(
            f"out must be an array of {'float64' if wanted == c.LK_FLOAT64 else 'float32'}, "
            f"got {getattr(out, 'dtype', type(out).__name__)}"
        )
    if not cnp.PyArray_SAMESHAPE(array, call.logits):
        raise ValueError(f"out must have shape {shape_of(call.logits)}, got {shape_of(array)}")
    if not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError("out must be writable")
    return array


cdef (char *, char *) extent(cnp.ndarray array) noexcept:
    cdef char *low = <char *>cnp.PyArray_DATA(array)
    cdef char *high = low + cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in range(array.ndim):
        low += min(array.strides[axis] * (array.shape[axis] - 1), 0)
        high += max(array.strides[axis] * (array.shape[axis] - 1), 0)
    return low, high


cdef Overlap overlap(Call call, cnp.ndarray out) except *:
    cdef Overlap found = APART
    cdef cnp.ndarray array
    cdef (char *, char *) written = extent(out), read
    for array in call.arrays or (call.logits,):
        read = extent(array)
        if read[0] < written[1] and written[0] < read[1]:
            if read[0] != written[0] or (<object>array).strides != (<object>out).strides:
                return PARTIAL
            found = SAME
    return found


cdef object new_rows(Call call, c.lk_output *output):
    cdef int number = number_of(output.dtype)
    cdef cnp.npy_intp width = call.native.rows.width, size = cnp.PyArray_SIZE(call.logits) + 16
    output.layout = c.lk_layout(NULL, width * (8 if output.dtype == c.LK_FLOAT64 else 4), NULL)
    if size < 4096 or call.launch is not None:
        return new_result(call, number, &output.layout.data, width)
    # Aligned to a cache line: a vector store across two lines takes twice as long.
    cdef cnp.ndarray memory = cnp.PyArray_EMPTY(1, &size, number, 0)
    cdef char *start = <char *>cnp.PyArray_DATA(memory)
    cdef cnp.ndarray rows = cnp.PyArray_SimpleNewFromData(
        call.logits.ndim, call.logits.shape, number, start + (-<size_t>start & 63)
    )
    cnp.set_array_base(rows, memory)
    return with_address(rows, &output.layout.data)


cdef bint can_write_to(Call call, row_writer kernel, cnp.ndarray target, Overlap shared) noexcept:
    if shared == SAME and call.launch is not None:
        # On a GPU, the other two read more of a row than the token that they write.
        if kernel != c.lk_adjust and kernel != c.lk_log_softmax:
            return False
    return (shared != PARTIAL and cnp.PyArray_ISALIGNED(target)
            and target.strides[target.ndim - 1] == cnp.PyArray_ITEMSIZE(target))


cdef object write_rows(Call call, row_writer kernel, object out):
    cdef c.lk_output output
    cdef cnp.ndarray target = None
    cdef Overlap shared
    output.dtype = c.LK_FLOAT64 if is_wide(call) else c.LK_FLOAT32
    if out is not None:
        target = borrow_out(call, out, output.dtype)
        shared = overlap(call, target)
        if can_write_to(call, kernel, target, shared):
            if shared == SAME and not call.marking:
                # Refuse before writing, so that an error leaves the input whole.
                output.layout.data = NULL
                call.finish(kernel(call.start(), &output))
            call.keep(lay_out(target, &output.layout))
            call.finish(kernel(call.start(), &output))
            return out
    result = new_rows(call, &output)
    call.finish(kernel(call.start(), &output))
    if out is None:
        return deliver(call, result)
    (target if call.launch is None else out)[...] = result
    return out
