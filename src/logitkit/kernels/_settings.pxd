cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t, uint64_t

from logitkit.kernels cimport _c as c


cdef tuple SETTING_NAMES

cdef double real(object value, str name) except? -1
cdef object whole_number(object value, str name)
cdef int64_t integer(object value, str name, int64_t least, int64_t most) except? -1
cdef uint64_t seed_of(object value) except? 1
cdef int store_setting(void *settings, int place, object value) except -1
cdef list bias_items(object logit_bias)
cdef int store_biases(c.lk_bias *biases, list items) except -1
cdef cnp.ndarray token_array(object tokens, str name)
cdef list listed(object values, str name, int64_t most)
cdef list one_per_row(object value, str name, tuple batch)


cdef inline bint is_plain(object value) noexcept:
    return value is None or type(value) is float or type(value) is int or type(value) is bool


cdef inline c.lk_ids ids_of(cnp.ndarray array) noexcept:
    return c.lk_ids(<uint32_t *>cnp.PyArray_DATA(array), array.shape[0])
