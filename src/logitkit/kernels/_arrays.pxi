# Seeing any array as a NumPy view, and handing results back in the caller's library.
import sys

import numpy as np

from logitkit.checks import MAX_ROWS, bounded_list

cimport numpy as cnp
from libc.stdint cimport int64_t

from logitkit.kernels cimport _c as c


cdef object ndarray = np.ndarray
cdef dict loaded_modules = sys.modules
cdef int64_t most_rows = MAX_ROWS


cdef inline cnp.ndarray check_shape(cnp.ndarray array, str name):
    """It comes before any copy: a broadcast array may be vast."""
    cdef int axis
    cdef double rows = 1
    if array.ndim == 0 or not 1 <= array.shape[array.ndim - 1] <= c.LK_MAX_VOCABULARY:
        raise ValueError(
            f"{name} must have a last axis of 1 to {c.LK_MAX_VOCABULARY} tokens, "
            f"got shape {shape_of(array)}"
        )
    for axis in range(array.ndim - 1):
        rows *= max(array.shape[axis], 1)
    if rows > most_rows:
        raise ValueError(f"{name} must have at most {MAX_ROWS} rows, got shape {shape_of(array)}")
    return array


cdef inline bint is_native_float(cnp.ndarray array, c.lk_dtype *dtype) noexcept:
    cdef int number = cnp.PyArray_TYPE(array)
    if number == cnp.NPY_FLOAT32:
        dtype[0] = c.LK_FLOAT32
    elif number == cnp.NPY_FLOAT16:
        dtype[0] = c.LK_FLOAT16
    elif number == cnp.NPY_FLOAT64:
        dtype[0] = c.LK_FLOAT64
    else:
        return False
    return cnp.PyArray_ISNOTSWAPPED(array)


cdef cnp.ndarray as_numpy(object value, str name):
    if isinstance(value, ndarray) and type(value).__name__ == "MaskedArray":
        raise TypeError(f"{name} must not be a masked array; pass its mask as `mask`")
    if type(value) is range:
        value = bounded_list(value, name)
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} is not an array: {error}") from None


cdef cnp.ndarray borrow_logits(object value, str name, c.lk_dtype *dtype):
    """A view of the floats in `value`, or a float64 copy of other numbers."""
    cdef cnp.ndarray array
    if type(value) is ndarray:
        array = <cnp.ndarray>value
    else:
        if hasattr(type(value), "__dlpack__") and not isinstance(value, ndarray):
            array = borrow_dlpack(value, name, dtype)
            if array is not None:
                return check_shape(array, name)
        array = as_numpy(value, name)
    if is_native_float(array, dtype):
        return check_shape(array, name)
    if array.dtype.type.__name__ == "bfloat16":
        dtype[0] = c.LK_BFLOAT16
        return check_shape(array, name)
    if array.dtype.kind not in "fiu" or array.itemsize > 8:
        raise TypeError(f"{name} must hold real numbers of at most 64 bits, got {array.dtype}")
    check_shape(array, name)
    array = array.astype(array.dtype.newbyteorder("=") if array.dtype.kind == "f" else np.float64)
    is_native_float(array, dtype)
    return array


cdef object torch_if_tensor(object value):
    if type(value) is ndarray:
        return None
    torch = loaded_modules.get("torch")
    return torch if torch is not None and isinstance(value, torch.Tensor) else None


def like(source, result):
    """A NumPy result as a kernel would give it for this input."""
    torch = torch_if_tensor(source)
    return torch.from_numpy(result) if torch is not None and type(result) is ndarray else result


cdef cnp.ndarray zeroed(size_t count, size_t size):
    """Memory for `count` C values."""
    cdef cnp.npy_intp words = count * size // 8 + 1
    return cnp.PyArray_ZEROS(1, &words, cnp.NPY_INT64, 0)


cdef inline tuple shape_of(cnp.ndarray array):
    return (<object>array).shape


cdef object lay_out(cnp.ndarray array, c.lk_layout *layout):
    """Where the rows of `array` start. Returns what must be kept alive for that, or None."""
    cdef int axis
    cdef cnp.npy_intp rows = 1
    layout.data = cnp.PyArray_DATA(array)
    layout.stride = 0
    layout.offsets = NULL
    for axis in range(array.ndim - 2, -1, -1):
        if array.shape[axis] == 1:
            continue
        if rows == 1:
            layout.stride = array.strides[axis]
        elif array.strides[axis] != rows * layout.stride:
            return lay_out_unevenly(array, layout)
        rows *= array.shape[axis]
    return None


cdef object lay_out_unevenly(cnp.ndarray array, c.lk_layout *layout):
    cdef cnp.ndarray offsets = np.zeros(1, np.int64)
    for axis in range(array.ndim - 1):
        steps = np.arange(array.shape[axis], dtype=np.int64) * array.strides[axis]
        offsets = np.add.outer(offsets, steps).ravel()
    layout.offsets = <int64_t *>cnp.PyArray_DATA(offsets)
    return offsets
