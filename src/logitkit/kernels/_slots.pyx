"""Samplers on a GPU. A BatchSampler has many slots, and a Sampler on its own has one."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uintptr_t

from logitkit.kernels._arrays cimport shape_of
from logitkit.kernels._call cimport open_call, open_on_device
from logitkit.kernels._results cimport new_array

cnp.import_array()


@cython.final
cdef class Slots:
    """`slots`, `tokens` and `values` are arrays on the device, or contiguous int64 in NumPy."""

    def __init__(self, like, int64_t count, int64_t capacity, int64_t vocab_size):
        """Free slots on the device of an array."""
        self.vocab_size = vocab_size
        self.allocate(open_on_device(like), NULL, count, capacity)
        self.memory[...] = 0

    cdef int allocate(self, Call call, const c.lk_sampler *sampler, int64_t count,
                      int64_t capacity) except -1:
        """With no sampler, each suits any."""
        cdef void *address
        self.native.count, self.native.capacity = count, capacity
        call.launch.context.backend.size_slots(&self.native, sampler, self.vocab_size)
        self.memory = call.launch.empty((count * self.native.stride,), "uint8", &address)
        self.native.memory, self.device = <uintptr_t>address, call.launch.context.device
        return 0

    cdef Call open(self):
        cdef Call call = open_on_device(self.memory)
        call.launch.context.slots = self.native
        return call

    cdef Call open_on(self, object logits, object slots, object mask):
        cdef Call call = open_call(logits, "mark")
        if call.launch is None or call.launch.context.device != self.device:
            raise ValueError(f"logits must be on the BatchSampler's GPU, {self.device}")
        call.launch.context.slots, call.settings.vocab_size = self.native, self.vocab_size
        self.choose(call, slots, len(slots))
        call.adjust(None, None, mask, None)
        return call

    cdef int choose(self, Call call, object slots, int64_t count) except -1:
        if not call.borrow_column(cuda.LK_COLUMN_slot, slots, "slots", c.LK_INTEGER, (count,)):
            call.launch.context.slot_ids = <int64_t *>cnp.PyArray_DATA(<cnp.ndarray?>slots)
        return 0

    cdef int write(self, Call call, int64_t slot, const c.lk_sampler *sampler,
                   int64_t start) except -1:
        """On the stream of a call, which may be for other slots."""
        cdef cuda.lk_launch_context context = call.launch.context
        context.slots, call.native.launch = self.native, &context
        cdef c.lk_status status = context.backend.write_slot(&call.native, slot, sampler, start)
        call.native.launch = &call.launch.context
        return call.finish(status)

    cdef int read(self, int64_t slot, c.lk_sampler *sampler, int64_t start) except -1:
        cdef Call call = self.open()
        cdef const cuda.lk_backend *backend = call.launch.context.backend
        cdef c.lk_status status
        with nogil:
            status = backend.read_slot(&call.native, slot, sampler, start)
        return call.finish(status)

    def free(self, int64_t slot):
        self.write(self.open(), slot, NULL, 0)

    def edit(self, int64_t count, slots, values, bint rewinds):
        """Appends a token to each slot, or takes back so many."""
        cdef Call call = self.open()
        cdef int64_t *on_host = NULL
        self.choose(call, slots, count)
        if not call.borrow_column(cuda.LK_COLUMN_target, values, "count" if rewinds else "tokens",
                                  c.LK_INTEGER, (count,)):
            on_host = <int64_t *>cnp.PyArray_DATA(<cnp.ndarray?>values)
        call.finish(call.launch.context.backend.edit_slots(
            &call.native, count, on_host, 0 if rewinds else self.vocab_size
        ))

    def sample(self, logits, slots, mask, int64_t k):
        """(tokens, integers, floats). Unless k is -1, the last two have each row's rank or
        log-probability, and then each row's k best."""
        cdef Call call = self.open_on(logits, slots, mask)
        cdef cuda.lk_results *reports = &call.launch.context.reports
        cdef int64_t *tokens
        cdef int64_t count = call.native.rows.count
        if count != len(slots):
            raise ValueError(f"slots has {len(slots)} rows, but logits {shape_of(call.logits)}")
        result, integers, floats = new_array(call, (count,), cnp.NPY_INT64, &tokens), None, None
        if k >= 0:
            integers = new_array(call, (count * (1 + k),), cnp.NPY_INT64, &reports.ranks)
            floats = new_array(call, (count * (1 + k),), cnp.NPY_FLOAT64, &reports.numbers)
            reports.k, reports.top_dtype = k, c.LK_FLOAT64
            reports.top_ids, reports.top_values = reports.ranks + count, reports.numbers + count
        call.finish(c.lk_sampler_sample(call.start(), NULL, tokens, NULL))
        return result, integers, floats

    def verify(self, logits, slots, mask, tokens, bint by_ratio, draft_logits):
        cdef Call call = self.open_on(logits, slots, mask)
        cdef c.lk_drafts *drafts = call.drafts(len(slots), tokens, by_ratio, draft_logits)
        cdef int64_t *recorded
        result = new_array(call, (len(slots), drafts.length + 1), cnp.NPY_INT64, &recorded)
        call.finish(c.lk_verify(call.start(), drafts, recorded))
        return result
