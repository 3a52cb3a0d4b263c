cimport cython
cimport numpy as cnp
from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t

from logitkit.kernels cimport _c as c
from logitkit.kernels._launch cimport Launch
from logitkit.kernels._rows cimport Rows
from logitkit.kernels._settings cimport is_plain, store_setting


cdef enum:
    ARENA_WORDS = 24


@cython.final
cdef class Call:
    cdef c.lk_call native
    cdef c.lk_buffer buffer
    cdef c.lk_settings settings
    cdef c.lk_settings *row_settings
    cdef cnp.ndarray logits  # the first buffer
    cdef tuple arrays  # all buffers, if the logits are Rows
    cdef object torch
    cdef Launch launch  # None on the CPU
    cdef list kept
    cdef bint marking
    cdef PyThreadState *paused
    cdef int64_t arena[ARENA_WORDS]  # spares a call on one row any allocation
    cdef size_t arena_used

    cdef int keep(self, object owner) except -1
    cdef void *allocate(self, size_t count, size_t size) except NULL
    cdef int use_device(self, object library) except -1
    cdef int deliver_like(self, object array) except -1
    cdef int describe(self, c.lk_buffer *buffer, cnp.ndarray array) except -1
    cdef cnp.ndarray borrow(self, object logits, str name, c.lk_buffer *buffer)
    cdef int borrow_rows(self, Rows rows) except -1
    cdef bint borrow_column(self, int column, object values, str name, c.lk_setting_kind kind,
                            tuple shape=*) except -1
    cdef list per_row(self, object value, str name)
    cdef int set_by_row(self, int place, object value) except -1
    cdef int check_bitmask(self, int64_t words, int64_t vocab_size) except -1
    cdef int set_mask(self, object mask) except -1
    cdef int set_biases(self, object logit_bias) except -1
    cdef c.lk_draw *draws(self, seed, step, sequence, draw) except NULL
    cdef int64_t *targets(self, object targets) except? NULL
    cdef c.lk_drafts *drafts(self, int64_t count, tokens, bint by_ratio, draft_logits) except NULL
    cdef c.lk_call *start(self) except NULL
    cdef int finish(self, c.lk_status status) except -1

    # These are inline, so that an argument left at its default costs no call.
    cdef inline int set(self, int place, object value) except -1:
        if value is None:
            return 0
        if self.row_settings == NULL and is_plain(value):
            return store_setting(&self.settings, place, value)
        return self.set_by_row(place, value)

    cdef inline int set_temperature(self, temperature) except -1:
        if type(temperature) is float and <double>temperature == 1:
            return 0
        return self.set(c.SETTING_temperature, temperature)

    cdef inline int set_cuts(self, temperature, top_k, top_p, min_p, temperature_last) except -1:
        self.set_temperature(temperature)
        self.set(c.SETTING_top_k, top_k)
        self.set(c.SETTING_top_p, top_p)
        self.set(c.SETTING_min_p, min_p)
        if temperature_last is not False:
            self.set(c.SETTING_temperature_last, temperature_last)
        return 0

    cdef inline int adjust(self, softcap, logit_bias, mask, vocab_size) except -1:
        self.set(c.SETTING_softcap, softcap)
        self.set(c.SETTING_vocab_size, vocab_size)
        if mask is not None:
            self.set_mask(mask)
        if logit_bias is not None:
            self.set_biases(logit_bias)
        return 0

    cdef inline tuple batch_shape(self):
        return (<object>self.logits).shape[:self.logits.ndim - 1]

    cdef inline bint is_single(self) noexcept:
        return self.logits.ndim == 1


cdef Call open_call(object logits, object errors)
cdef Call open_on_device(object like)
cdef int check_bitmask(int64_t words, int64_t size) except -1
cdef int raise_failure(c.lk_status status, const char *error) except -1
