"""One call into C: its rows, arguments, scratch and errors."""

from collections.abc import Mapping

import numpy as np

from logitkit.kernels.errors import LogitsError

cimport cython
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from libc.stdint cimport INT64_MAX, INT64_MIN, UINT32_MAX, uint32_t, uint64_t

from logitkit.kernels cimport _cuda as cuda
from logitkit.kernels cimport _arrays as arrays
from logitkit.kernels._arrays cimport as_numpy, device_library, lay_out, shape_of, zeroed
from logitkit.kernels._settings cimport SETTING_NAMES, bias_items, integer, is_plain, one_per_row
from logitkit.kernels._settings cimport real, seed_of, store_biases, store_setting

cnp.import_array()


cdef extern from "Python.h":
    PyThreadState *PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState *)

# Under this many logits, a call is over before another thread could use the GIL.
cdef int64_t RELEASE_GIL_FROM = 1 << 14

# The last call's scratch, which the next call takes. The GIL guards both.
cdef void *idle_scratch = NULL
cdef size_t idle_scratch_size = 0

cdef c.lk_settings DEFAULT_SETTINGS = c.lk_default_settings()


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Call:
    cdef int keep(self, object owner) except -1:
        if owner is not None:
            if self.kept is None:
                self.kept = []
            self.kept.append(owner)
        return 0

    cdef void *allocate(self, size_t count, size_t size) except NULL:
        """Zeroed memory that lives as long as the call."""
        cdef size_t words = count * size // 8 + 1
        if self.arena_used + words <= ARENA_WORDS:
            self.arena_used += words
            return &self.arena[self.arena_used - words]
        cdef cnp.ndarray memory = zeroed(count, size)
        self.keep(memory)
        return cnp.PyArray_DATA(memory)

    cdef int describe(self, c.lk_buffer *buffer, cnp.ndarray array) except -1:
        buffer.token_stride = array.strides[array.ndim - 1]
        return self.keep(lay_out(array, &buffer.layout))

    cdef int use_device(self, object library) except -1:
        self.launch = Launch.__new__(Launch)
        self.launch.library, self.marking = library, True  # A device cannot raise.
        self.native.rows.device, self.native.launch = c.LK_CUDA, &self.launch.context
        return 0

    cdef int deliver_like(self, object array) except -1:
        """Results for a torch tensor on the CPU are tensors too."""
        self.torch = arrays.torch_if_tensor(array) if self.launch is None else None
        return 0

    cdef cnp.ndarray borrow(self, object logits, str name, c.lk_buffer *buffer):
        """Logits that must lie on the call's device."""
        cdef cnp.ndarray view
        if self.launch is None:
            view = arrays.borrow_logits(logits, name, &buffer.dtype)
        elif self.launch.like is not None and device_library(logits) is None:
            raise TypeError(f"{name} must be on the logits' device")
        else:
            tensor = self.launch.borrow(logits, name)
            view = arrays.device_logits(tensor, logits, name, &buffer.dtype)
        buffer.weight = 1
        self.describe(buffer, view)
        return view

    cdef int borrow_rows(self, Rows rows) except -1:
        rows.check()
        self.arrays = rows.arrays  # Another thread may empty those from here on.
        if rows.library is not None:
            self.use_device(rows.library)
            self.arrays = tuple([self.launch.borrow(array, "rows").view for array in self.arrays])
        self.logits = self.arrays[0]
        self.native.rows.vocab_size, self.native.rows.plausibility = rows.limit, rows.plausibility
        self.native.rows.first_id, self.native.rows.full_width = rows.first_id, rows.full_width
        cdef Py_ssize_t i, count = len(self.arrays)
        cdef c.lk_buffer *buffers = <c.lk_buffer *>self.allocate(count, sizeof(c.lk_buffer))
        for i in range(count):
            self.describe(&buffers[i], self.arrays[i])
            buffers[i].dtype = <c.lk_dtype><int>rows.dtypes[i]
            buffers[i].weight = rows.weights[i]
        self.native.rows.buffers, self.native.rows.buffer_count = buffers, count
        return 0

    cdef bint borrow_column(self, int column, object values, str name, c.lk_setting_kind kind,
                            tuple shape=None) except -1:
        """Whether these values lie on the logits' device, where the kernel will read them."""
        return self.launch is not None and self.launch.borrow_column(
            column, values, name, shape or self.batch_shape(), kind
        )

    cdef list per_row(self, object value, str name):
        return None if is_plain(value) else one_per_row(value, name, self.batch_shape())

    cdef int set_by_row(self, int place, object value) except -1:
        cdef int64_t row, count = self.native.rows.count
        if self.borrow_column(place, value, SETTING_NAMES[place], c.lk_setting_infos[place].kind):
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

    cdef int check_bitmask(self, int64_t words, int64_t vocab_size) except -1:
        cdef c.lk_rows *rows = &self.native.rows
        cdef int64_t size = rows.full_width or rows.first_id + rows.width
        return check_bitmask(words, min(size, vocab_size or size, rows.vocab_size or size))

    cdef int set_mask(self, object mask) except -1:
        cdef cnp.ndarray array
        if self.launch is not None and device_library(mask) is not None:
            array = self.launch.borrow_mask(mask, &self.native.rows.mask)
        else:
            array = arrays.borrow_mask(mask, &self.native.rows.mask)
            if self.launch is not None:
                self.launch.context.mask_on_host = True
        if (cnp.PyArray_SIZE(array) != self.native.rows.mask.length
                and shape_of(array)[:array.ndim - 1] != self.batch_shape()):
            raise ValueError(
                f"mask must have one row, or one per row of logits {shape_of(self.logits)}, "
                f"got shape {shape_of(array)}"
            )
        if self.native.rows.mask.kind == c.LK_MASK_BITS:
            self.check_bitmask(self.native.rows.mask.length, least_vocab_size(&self.native))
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

    cdef c.lk_draw *draws(self, seed, step, sequence, draw) except NULL:
        cdef int64_t row, count = self.native.rows.count
        cdef c.lk_draw *draws = <c.lk_draw *>self.allocate(count, sizeof(c.lk_draw))
        cdef list uniforms, seeds, steps, sequences
        if draw is not None:
            if seed is not None or step is not None or sequence is not None:
                raise ValueError("draw takes the place of seed, step and sequence: pass it alone")
            if self.borrow_column(cuda.LK_COLUMN_draw, draw, "draw", c.LK_REAL):
                draw = 0.0
            uniforms = self.per_row(draw, "draw")
            for row in range(count):
                draws[row].use_uniform = True
                draws[row].uniform = real(of_row(draw, uniforms, row), "draw")
            return draws
        if seed is not None and step is None:
            raise ValueError(
                "seed needs step, which must change with each token: the same noise at every step "
                "makes a text repeat itself"
            )
        if self.launch is not None:
            self.launch.context.seeded = seed is not None and not (
                isinstance(seed, (list, tuple)) and any([each is None for each in seed])
            )
            if self.borrow_column(cuda.LK_COLUMN_sequence, sequence, "sequence", c.LK_INTEGER):
                sequence = 0
            if self.borrow_column(cuda.LK_COLUMN_step, step, "step", c.LK_INTEGER):
                step = 0
            if self.borrow_column(cuda.LK_COLUMN_seed, seed, "seed", c.LK_INTEGER):
                seed, sequence = 0, 0 if sequence is None and seed.ndim else sequence
        seeds, steps = self.per_row(seed, "seed"), self.per_row(step, "step")
        sequences = self.per_row(sequence, "sequence")
        cdef uint64_t shared = seed_of(seed) if seeds is None else 0
        for row in range(count):
            draws[row].seed = shared if seeds is None else seed_of(seeds[row])
            if step is not None:
                draws[row].step = integer(of_row(step, steps, row), "step", 0, UINT32_MAX)
            draws[row].sequence = <uint32_t>row if seeds is None else 0
            if sequence is not None:
                draws[row].sequence = integer(
                    of_row(sequence, sequences, row), "sequence", 0, UINT32_MAX
                )
        if seed is None and sequence is not None:  # rows with one sequence must still be fresh
            for row in range(count):
                draws[row].seed = c.lk_fresh_seed()
        return draws

    cdef int64_t *targets(self, object targets) except? NULL:
        """A copy, which no other thread can rewrite; NULL if they lie on the logits' device."""
        cdef int64_t *ids = NULL
        cdef bint on_device = self.borrow_column(
            cuda.LK_COLUMN_target, targets, "targets", c.LK_INTEGER
        )
        if self.is_single() and not on_device:
            ids = <int64_t *>self.allocate(1, sizeof(int64_t))
            ids[0] = integer(targets, "targets", INT64_MIN, INT64_MAX)
            return ids
        array = targets if on_device else as_numpy(targets, "targets")
        if tuple(array.shape) != self.batch_shape():
            raise ValueError(
                f"targets must have one id per row, shape {self.batch_shape()}, "
                f"got shape {tuple(array.shape)}"
            )
        if on_device:
            return NULL
        if not cnp.PyArray_ISSIGNED(array):
            values = array.ravel().tolist()
            array = [integer(one, "targets", INT64_MIN, INT64_MAX) for one in values]
        array = np.array(array, np.int64, order="C")
        self.keep(array)
        return <int64_t *>cnp.PyArray_DATA(array)

    cdef c.lk_drafts *drafts(self, int64_t count, tokens, bint by_ratio, draft_logits) except NULL:
        """Those of `count` sequences."""
        if tokens.ndim != 2 or len(tokens) != count:
            raise ValueError(
                f"tokens must hold one draft per sampler, got shape {tuple(tokens.shape)}"
            )
        cdef int64_t length = tokens.shape[1], width = self.native.rows.width
        if self.native.rows.count != count * (length + 1):
            raise ValueError(
                f"logits must have {length + 1} rows for each of {count} drafts of {length} "
                f"tokens, got shape {shape_of(self.logits)}"
            )
        cdef c.lk_drafts *drafts = <c.lk_drafts *>self.allocate(1, sizeof(c.lk_drafts))
        drafts[0] = c.lk_drafts(sizeof(c.lk_drafts), length, NULL, by_ratio, NULL)
        if not self.borrow_column(cuda.LK_COLUMN_target, tokens, "tokens", c.LK_INTEGER,
                                  (count, length)):
            tokens = np.array(tokens, np.int64, order="C")
            self.keep(tokens)
            drafts.tokens = <int64_t *>cnp.PyArray_DATA(tokens)
        if draft_logits is None or not length:
            return drafts
        cdef c.lk_buffer *proposal = <c.lk_buffer *>self.allocate(1, sizeof(c.lk_buffer))
        cdef cnp.ndarray q = self.borrow(draft_logits, "draft_logits", proposal)
        if q.shape[q.ndim - 1] != width or cnp.PyArray_SIZE(q) != count * length * width:
            raise ValueError(
                f"draft_logits must have a row of {width} for each of {count} x {length} draft "
                f"tokens, got shape {shape_of(q)}"
            )
        self.keep(q)
        drafts.logits = proposal
        return drafts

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
        # A device needs no scratch, and keeps the GIL to allocate.
        if size and rows.count * rows.width >= RELEASE_GIL_FROM:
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
        if status == c.LK_OK:
            return 0
        if self.launch is not None and self.launch.error is not None:
            error, self.launch.error = self.launch.error, None
            raise error
        raise_failure(status, self.native.error)
        cause, row = self.native.error.decode(), self.native.error_row
        if status == c.LK_BAD_ARGUMENT:
            raise ValueError(cause if row < 0 or self.is_single() else f"row {row}: {cause}")
        if not self.marking:
            raise LogitsError(row, cause)
        return 0


cdef inline object of_row(object value, list values, int64_t row):
    return value if values is None else values[row]


cdef int64_t least_vocab_size(const c.lk_call *call) noexcept:
    """0 if no row has one."""
    cdef int64_t row, size, least = 0
    for row in range(call.settings_count):
        size = call.settings[row].vocab_size
        if size and not 0 < least < size:
            least = size
    return least


cdef int check_bitmask(int64_t words, int64_t size) except -1:
    """A short one is most likely a list of token ids."""
    if 0 < 2 * 32 * words < size:
        raise ValueError(
            f"mask has 32-bit integers, so it is a bitmask, but its {words} words cover under "
            f"half of the {size} tokens: to allow some ids, pass booleans that are True there"
        )
    return 0


cdef int raise_failure(c.lk_status status, const char *error) except -1:
    """For the statuses that no argument is to blame for."""
    if status == c.LK_NO_MEMORY:
        raise MemoryError("no memory for a sampler's history")
    if status == c.LK_DEVICE_ERROR:
        raise RuntimeError(f"CUDA failed: {error.decode()}")
    return 0


cdef Call open_on_device(object like):
    """A call without rows, on the device and the current stream of an array."""
    cdef Call call = Call.__new__(Call)
    call.use_device(device_library(like))
    call.launch.borrow(like, "device")
    return call


cdef Call open_call(object logits, object errors):
    cdef Call call = Call.__new__(Call)
    cdef c.lk_rows *rows = &call.native.rows
    if errors != "raise":
        if errors != "mark":
            raise ValueError(f'errors must be "raise" or "mark", got {errors!r}')
        call.marking = True
    if type(logits) is Rows:
        call.borrow_rows(logits)
    else:
        if not cnp.PyArray_CheckExact(logits):
            library = device_library(logits)
            if library is not None:
                call.use_device(library)
            call.deliver_like(logits)
        call.logits = call.borrow(logits, "logits", &call.buffer)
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
