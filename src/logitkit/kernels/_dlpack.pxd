cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, uint8_t

from logitkit.kernels cimport _c as c


cdef enum:
    DL_CPU = 1


@cython.final
cdef class Tensor:
    cdef cnp.ndarray view
    cdef int32_t device
    cdef uint8_t code, bits
    cdef bint is_float
    cdef c.lk_dtype dtype  # if it is a float


cdef Tensor host_tensor(object source, str name)
cdef Tensor device_tensor(object source, str name, int32_t device_type, object stream)
cdef bint current_stream(object source, int32_t device_type, int32_t device,
                         void **stream) except -1
