# One call into C: its rows, settings, scratch and errors.
from collections.abc import Mapping

import numpy as np

from logitkit.kernels.errors import LogitsError

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cpython.pystate cimport PyThreadState
from libc.stdint cimport INT64_MAX, int64_t

from logitkit.kernels cimport _c as c


cdef extern from "Python.h":
    PyThreadState *PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState *)

# Under this many logits, a call is over before another thread could use the GIL.
cdef int64_t RELEASE_GIL_FROM = 1 << 14

# The last call's scratch, which the next call takes. The GIL guards both.
cdef void *idle_scratch = NULL
cdef size_t idle_scratch_size = 0


@cython.final
@cython.no_gc
@cython.freelist(8)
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

    cdef int keep(self, object owner) except -1:
        if owner is not None:
            if self.kept is None:
                self.kept = []
            self.kept.append(owner)
        return 0

    cdef void *allocate(self, size_t count, size_t size) except NULL:
        cdef cnp.ndarray memory = zeroed(count, size)
        self.keep(memory)
        return cnp.PyArray_DATA(memory)

    cdef int describe(self, c.lk_buffer *buffer, cnp.ndarray array) except -1:
        buffer.token_stride = array.strides[array.ndim - 1]
        return self.keep(lay_out(array, &buffer.layout))

    cdef int move_to(self, object library) except -1:
        self.launch = Launch.__new__(Launch)
        self.launch.library, self.native.rows.device = library, c.LK_CUDA
        return 0

    cdef inline bint takes_column(self, int column, object values, str name,
                                  c.lk_setting_kind kind) except -1:
        """Whether these values lie on the logits' device, where the kernel will read them."""
        return self.launch is not None and self.launch.take_column(
            column, values, name, self.batch_shape(), kind
        )

    cdef int read_rows(self, Rows rows) except -1:
        rows.check()
        self.arrays = rows.arrays  # Another thread may empty those from here on.
        if rows.library is not None:
            self.move_to(rows.library)
            self.arrays = tuple([self.launch.take(array, "rows").view for array in self.arrays])
        self.logits = self.arrays[0]
        self.native.rows.vocab_size, self.native.rows.plausibility = rows.limit, rows.plausibility
        self.native.rows.first_id, self.native.rows.full_width = rows.first_id, rows.full_width
        cdef Py_ssize_t i, count = len(self.arrays)
        cdef c.lk_buffer *buffers = &self.buffer
        if count > 1:
            buffers = <c.lk_buffer *>self.allocate(count, sizeof(c.lk_buffer))
        for i in range(count):
            self.describe(&buffers[i], self.arrays[i])
            buffers[i].dtype = <c.lk_dtype><int>rows.dtypes[i]
            buffers[i].weight = rows.weights[i]
        self.native.rows.buffers, self.native.rows.buffer_count = buffers, count
        return 0

    cdef inline bint is_single(self) noexcept:
        return self.logits.ndim == 1

    cdef inline tuple batch_shape(self):
        return shape_of(self.logits)[:self.logits.ndim - 1]

    cdef inline list per_row(self, object value, str name):
        return None if is_plain(value) else one_per_row(value, name, self.batch_shape())

    cdef inline int set(self, int place, object value) except -1:
        if value is None:
            return 0
        if self.row_settings == NULL and is_plain(value):
            return store_setting(&self.settings, place, value)
        return self.set_by_row(place, value)

    cdef int set_by_row(self, int place, object value) except -1:
        cdef int64_t row, count = self.native.rows.count
        if self.takes_column(place, value, SETTING_NAMES[place], c.lk_setting_infos[place].kind):
            return 0
        cdef list values = self.per_row(value, SETTING_NAMES[place])
        if values is None:
            store_setting(&self.settings, place, value)
        elif self.row_settings == NULL:
            self.row_settings = <c.lk_settings *>self.allocate(count, sizeof(c.lk_settings))
            for row in range(count):
                self.row_settings[row] = self.settings
            self.native.settings, self.native.settings_count = self.row_settings, count
        for row in range(count if self.row_settings else 0):
            try:
                store_setting(&self.row_settings[row], place, of_row(value, values, row))
            except (TypeError, ValueError) as error:
                raise type(error)(f"row {row}: {error}") from None
        return 0

    cdef int adjust(self, softcap, logit_bias, mask, vocab_size) except -1:
        self.set(c.SETTING_softcap, softcap)
        self.set(c.SETTING_vocab_size, vocab_size)
        if mask is not None:
            self.set_mask(mask)
            if self.native.rows.mask.kind == c.LK_MASK_BITS:
                self.check_bitmask(self.native.rows.mask.length, self.least_vocab_size())
        if logit_bias is not None:
            self.set_biases(logit_bias)
        return 0

    cdef int64_t least_vocab_size(self) noexcept:
        """0 if no row has one."""
        cdef int64_t row, size, least = 0
        for row in range(self.native.settings_count):
            size = self.native.settings[row].vocab_size
            if size and not 0 < least < size:
                least = size
        return least

    cdef int check_bitmask(self, int64_t words, int64_t vocab_size) except -1:
        """A short one is most likely a list of token ids."""
        cdef c.lk_rows *rows = &self.native.rows
        cdef int64_t size = rows.full_width or rows.first_id + rows.width
        size = min(size, vocab_size or size, rows.vocab_size or size)
        if 0 < 2 * 32 * words < size:
            raise ValueError(
                f"mask has 32-bit integers, so it is a bitmask, but its {words} words cover under "
                f"half of the {size} tokens: to allow some ids, pass booleans that are True there"
            )
        return 0

    cdef int set_mask(self, object mask) except -1:
        cdef cnp.ndarray array
        if self.launch is not None and library_of(mask) is not None:
            array = self.launch.take_mask(mask, &self.native.rows.mask)
        else:
            array = borrow_mask(mask, &self.native.rows.mask)
            if self.launch is not None:
                self.launch.request.mask_on_host = True
        if (cnp.PyArray_SIZE(array) != self.native.rows.mask.length
                and shape_of(array)[:array.ndim - 1] != self.batch_shape()):
            raise ValueError(
                f"mask must have one row, or one per row of logits {shape_of(self.logits)}, "
                f"got shape {shape_of(array)}"
            )
        self.keep(array)
        return self.keep(lay_out(array, &self.native.rows.mask.layout))

    cdef int set_biases(self, object logit_bias) except -1:
        cdef list by_row = None
        if type(logit_bias) is not dict and not isinstance(logit_bias, Mapping):
            if isinstance(logit_bias, (list, tuple)):
                by_row = self.per_row(logit_bias, "logit_bias")
            else:
                bias_items(logit_bias)
        cdef list items = [bias_items(one) for one in ([logit_bias] if by_row is None else by_row)]
        cdef int64_t *starts = <int64_t *>self.allocate(len(items) + 1, sizeof(int64_t))
        cdef Py_ssize_t row
        for row in range(len(items)):
            starts[row + 1] = starts[row] + len(<list>items[row])
        cdef int64_t count = starts[len(items)]
        cdef c.lk_bias *biases = <c.lk_bias *>self.allocate(count, sizeof(c.lk_bias))
        for row in range(len(items)):
            store_biases(biases + starts[row], items[row])
        self.native.rows.biases, self.native.rows.bias_count = biases, count
        if by_row is not None:
            self.native.rows.bias_starts = starts
        return 0

    cdef c.lk_call *start(self) except NULL:
        """Takes the scratch and may release the GIL: only C may run until `finish`."""
        global idle_scratch, idle_scratch_size
        cdef c.lk_rows *rows = &self.native.rows
        cdef size_t size = c.lk_scratch_size(rows)
        if idle_scratch and idle_scratch_size >= size:
            self.native.scratch, self.native.scratch_size = idle_scratch, idle_scratch_size
            idle_scratch, idle_scratch_size = NULL, 0
        else:
            self.native.scratch, self.native.scratch_size = PyMem_RawMalloc(size), size
            if not self.native.scratch:
                raise MemoryError(f"no memory for {size} bytes of scratch")
        if rows.count * rows.width >= RELEASE_GIL_FROM:
            self.paused = PyEval_SaveThread()
        return &self.native

    cdef int finish(self, c.lk_status status) except -1:
        global idle_scratch, idle_scratch_size
        if self.paused:
            PyEval_RestoreThread(self.paused)
            self.paused = NULL
        if self.native.scratch_size > idle_scratch_size:
            idle_scratch, self.native.scratch = self.native.scratch, idle_scratch
            idle_scratch_size = self.native.scratch_size
        PyMem_RawFree(self.native.scratch)
        return self.conclude(status)

    cdef inline int conclude(self, c.lk_status status) except -1:
        if status == c.LK_NO_MEMORY:
            raise MemoryError("no memory for a sampler's history")
        if status == c.LK_OK or (self.marking and status != c.LK_BAD_ARGUMENT):
            return 0
        cause, row = self.native.error.decode(), self.native.error_row
        if status != c.LK_BAD_ARGUMENT:
            raise LogitsError(row, cause)
        raise ValueError(cause if row < 0 or self.is_single() else f"row {row}: {cause}")

    cdef cnp.ndarray new_result(self, int number, cnp.npy_intp last=-1):
        """An array with a value, or `last` values, for each row."""
        cdef cnp.npy_intp shape[64]
        cdef int axis, ndim = self.logits.ndim
        for axis in range(ndim):
            shape[axis] = self.logits.shape[axis]
        shape[ndim - 1] = last
        return cnp.PyArray_EMPTY(ndim - (last < 0), shape, number, 0)

    cdef inline object deliver(self, cnp.ndarray result):
        return result if self.torch is None else self.torch.from_numpy(result)

    cdef bint is_wide(self) noexcept:
        cdef int64_t i
        for i in range(self.native.rows.buffer_count):
            if self.native.rows.buffers[i].dtype == c.LK_FLOAT64:
                return True
        return False


cdef int describe_mask(cnp.ndarray view, bint flags, bint words, object mask,
                       c.lk_mask *native) except -1:
    if not flags and not words:
        raise TypeError(f"mask must be booleans or a 32-bit bitmask, got {mask.dtype}")
    if view.ndim == 0:
        raise ValueError("mask must have a last axis of tokens, got a scalar")
    native.kind = c.LK_MASK_BYTES if flags else c.LK_MASK_BITS
    native.length = view.shape[view.ndim - 1]
    return 0


cdef cnp.ndarray borrow_mask(object mask, c.lk_mask *native):
    """Sets the kind and length, and returns the mask with contiguous rows."""
    cdef cnp.ndarray array = mask if type(mask) is ndarray else as_numpy(mask, "mask")
    describe_mask(
        array, cnp.PyArray_ISBOOL(array),
        cnp.PyArray_ISINTEGER(array) and cnp.PyArray_ITEMSIZE(array) == 4, array, native,
    )
    if (array.strides[array.ndim - 1] == cnp.PyArray_ITEMSIZE(array)
            and cnp.PyArray_ISNOTSWAPPED(array)):
        return array
    return np.ascontiguousarray(check_shape(array, "mask"), array.dtype.newbyteorder("="))


cdef list bias_items(object logit_bias):
    if logit_bias is None:
        return []
    if type(logit_bias) is not dict and not isinstance(logit_bias, Mapping):
        raise TypeError(f"logit_bias must map token ids to offsets, got {type(logit_bias)}")
    return list(logit_bias.items())


cdef int store_biases(c.lk_bias *biases, list items) except -1:
    for token, offset in items:
        biases.id = integer(token, "a logit_bias id", -INT64_MAX, INT64_MAX)
        biases.offset = real(offset, "a logit_bias offset")
        biases += 1
    return 0


cdef Call open_call(object logits, object errors):
    cdef Call call = Call.__new__(Call)
    cdef c.lk_rows *rows = &call.native.rows
    if errors != "raise":
        if errors != "mark":
            raise ValueError(f'errors must be "raise" or "mark", got {errors!r}')
        call.marking = True
    if type(logits) is Rows:
        call.read_rows(logits)
    else:
        library = library_of(logits)
        if library is None:
            call.logits = borrow_logits(logits, "logits", &call.buffer.dtype)
            call.torch = torch_if_tensor(logits)
        else:
            call.move_to(library)
            call.logits = placed_logits(
                call.launch.take(logits, "logits"), logits, "logits", &call.buffer.dtype
            )
        call.buffer.weight = 1
        call.describe(&call.buffer, call.logits)
        rows.buffers, rows.buffer_count = &call.buffer, 1
    cdef int axis
    rows.size, rows.count = sizeof(c.lk_rows), 1
    rows.width = call.logits.shape[call.logits.ndim - 1]
    for axis in range(call.logits.ndim - 1):
        rows.count *= call.logits.shape[axis]
    call.settings = DEFAULT_SETTINGS
    call.native.size = sizeof(c.lk_call)
    call.native.settings, call.native.settings_count = &call.settings, 1
    return call


cdef inline int set_cuts(Call call, temperature, top_k, top_p, min_p, temperature_last) except -1:
    call.set(c.SETTING_temperature, temperature)
    call.set(c.SETTING_top_k, top_k)
    call.set(c.SETTING_top_p, top_p)
    call.set(c.SETTING_min_p, min_p)
    return call.set(c.SETTING_temperature_last, temperature_last)


cdef inline Call open_tempered(logits, temperature, softcap, logit_bias, mask, vocab_size, errors):
    cdef Call call = open_call(logits, errors)
    call.set(c.SETTING_temperature, temperature)
    call.adjust(softcap, logit_bias, mask, vocab_size)
    return call
