cimport cython
cimport numpy as cnp

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda
from logitkit.kernels._dlpack cimport Tensor


@cython.final
cdef class Launch:
    cdef cuda.lk_launch_context context
    cdef object library, like, error
    cdef list kept

    cdef Tensor borrow(self, object array, str name)
    cdef cnp.ndarray borrow_mask(self, object mask, c.lk_mask *native)
    cdef bint borrow_column(self, int column, object values, str name, tuple shape,
                            c.lk_setting_kind kind) except -1
    cdef object empty(self, tuple shape, str dtype, void **address)
