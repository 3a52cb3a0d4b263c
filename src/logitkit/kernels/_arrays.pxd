cimport numpy as cnp

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda
from logitkit.kernels._dlpack cimport Tensor


cdef cnp.ndarray as_numpy(object value, str name)
cdef bint is_native_float(cnp.ndarray array, c.lk_dtype *dtype) noexcept
cdef cnp.ndarray borrow_logits(object value, str name, c.lk_dtype *dtype)
cdef cnp.ndarray borrow_mask(object mask, c.lk_mask *native)
cdef int describe_mask(cnp.ndarray view, bint flags, bint words, object mask,
                       c.lk_mask *native) except -1
cdef object lay_out(cnp.ndarray array, c.lk_layout *layout)
cdef object torch_if_tensor(object value)

cdef const cuda.lk_backend *require_backend() except NULL
cdef object device_library(object value)
cdef Tensor borrow_on_device(object array, str name)
cdef cnp.ndarray device_logits(Tensor tensor, object logits, str name, c.lk_dtype *dtype)


cdef inline tuple shape_of(cnp.ndarray array):
    return (<object>array).shape


cdef inline cnp.ndarray zeroed(size_t count, size_t size):
    """Memory for `count` C values."""
    cdef cnp.npy_intp words = count * size // 8 + 1
    return cnp.PyArray_ZEROS(1, &words, cnp.NPY_INT64, 0)
