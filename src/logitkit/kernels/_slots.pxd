cimport cython
from libc.stdint cimport int32_t, int64_t

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda
from logitkit.kernels._call cimport Call


@cython.final
cdef class Slots:
    cdef cuda.lk_slots native
    cdef object memory
    cdef int32_t device
    cdef int64_t vocab_size

    cdef int allocate(self, Call call, const c.lk_sampler *sampler, int64_t count,
                      int64_t capacity) except -1
    cdef Call open(self)
    cdef Call open_on(self, object logits, object slots, object mask)
    cdef int choose(self, Call call, object slots, int64_t count) except -1
    cdef int write(self, Call call, int64_t slot, const c.lk_sampler *sampler,
                   int64_t start) except -1
    cdef int read(self, int64_t slot, c.lk_sampler *sampler, int64_t start) except -1
