cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Rows:
    cdef tuple arrays, dtypes
    cdef object library  # None, or that of `arrays`, which then lie on a device
    cdef tuple leases  # its own first, then those of what it was merged from
    cdef readonly tuple weights
    cdef readonly double plausibility
    cdef readonly bint requires_grad  # of a tensor that they borrow
    cdef int64_t limit
    cdef int64_t first_id, full_width  # 0 but from `shard`

    cdef int check(self) except -1


cdef tuple rows_to_merge(object rows, object weights, bint of_probabilities)
