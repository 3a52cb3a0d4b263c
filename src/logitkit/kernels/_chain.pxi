# The C sampler. logitkit.sampler gives it its public face.
import numpy as np

cimport cython
cimport numpy as cnp
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda


STAGES = tuple([c.lk_stage_names[stage].decode() for stage in range(c.LK_STAGE_COUNT)])
cdef tuple CHAIN_KINDS = ("greedy", "uncut", "plain", "leading", "other")


@cython.final
cdef class Config:
    """An lk_sampler_config, and the memory that it points to."""

    cdef c.lk_sampler_config native
    cdef list kept

    def __init__(self, dict settings):
        self.native, self.kept = c.lk_default_sampler_config(), []
        for place, name in enumerate(SETTING_NAMES):
            store_setting(&self.native, place, settings.get(name))
        self.native.penalty_exempt = self.ids(settings.get("penalty_exempt"), "penalty_exempt")
        self.native.xtc_exempt = self.ids(settings.get("xtc_exempt"), "xtc_exempt")
        self.native.end_tokens = self.ids(settings.get("end_tokens"), "end_tokens")
        self.native.banned_sequences = self.phrases(settings, "banned_sequences")
        self.native.dry_breakers = self.phrases(settings, "dry_breakers")
        items = bias_items(settings.get("logit_bias"))
        cdef c.lk_bias *biases = <c.lk_bias *>self.allocate(len(items), sizeof(c.lk_bias))
        store_biases(biases, items)
        self.native.biases, self.native.bias_count = biases, len(items)
        if settings.get("order") is not None:
            self.set_order(settings["order"])
        if settings.get("mask") is not None:
            self.set_mask(settings["mask"])

    cdef void *allocate(self, size_t count, size_t size) except NULL:
        self.kept.append(zeroed(count, size))
        return cnp.PyArray_DATA(self.kept[len(self.kept) - 1])

    cdef c.lk_ids ids(self, object tokens, str name) except *:
        self.kept.append(token_array(() if tokens is None else tokens, name))
        return ids_of(self.kept[len(self.kept) - 1])

    cdef c.lk_phrases phrases(self, dict settings, str name) except *:
        cdef list given = settings.get(name) or []
        cdef c.lk_ids *phrases = <c.lk_ids *>self.allocate(len(given), sizeof(c.lk_ids))
        for i in range(len(given)):
            phrases[i] = self.ids(given[i], name)
        return c.lk_phrases(phrases, len(given))

    cdef int set_order(self, list names) except -1:
        cdef c.lk_stage *order = <c.lk_stage *>self.allocate(len(names), sizeof(c.lk_stage))
        for i in range(len(names)):
            if names[i] not in STAGES:
                raise ValueError(f"order must name some of {', '.join(STAGES)}, got {names[i]!r}")
            order[i] = <c.lk_stage><int>STAGES.index(names[i])
        self.native.order, self.native.order_count = order, len(names)
        return 0

    cdef int set_mask(self, object mask) except -1:
        cdef cnp.ndarray array = borrow_mask(mask, &self.native.mask)
        if cnp.PyArray_SIZE(array) != self.native.mask.length:
            raise ValueError(f"a sampler's mask must have one row, got shape {shape_of(array)}")
        self.kept.append(array)
        self.native.mask.layout.data = cnp.PyArray_DATA(array)
        return 0


@cython.final
cdef class Chain:
    cdef c.lk_sampler *native
    cdef bint busy
    cdef int holds  # how many `with` blocks of one thread, the holder, are open
    cdef unsigned long holder
    cdef readonly uint64_t seed
    cdef int64_t logprobs  # -1 if none are wanted
    cdef bint final_logprobs
    cdef c.lk_settings raw  # what still applies to the model's own distribution
    cdef public int64_t bitmask_words  # of its own mask, to be checked against each row; or 0
    cdef readonly str kind
    cdef tuple last_report
    cdef readonly str missing_on_device
    cdef cuda.lk_mirror mirror
    cdef object memory  # the mirror's
    cdef int32_t device
    cdef tuple unread  # a report that is still on the device: its arrays, and the row

    def __init__(self, dict settings):
        cdef Config config = Config(settings)
        cdef char error[c.LK_ERROR_SIZE]
        if self.native:
            raise TypeError("a Chain is initialised once")
        cdef c.lk_status status = c.lk_sampler_new(&config.native, &self.native, error)
        if status != c.LK_OK:
            raise MemoryError() if status == c.LK_NO_MEMORY else ValueError(error.decode())
        self.kind = CHAIN_KINDS[c.lk_sampler_kind(self.native)]
        self.logprobs, self.final_logprobs = config.native.logprobs, config.native.final_logprobs
        cdef const char *missing = cuda.lk_missing_on_device(self.native)
        self.missing_on_device = missing.decode() if missing else None
        if config.native.mask.kind == c.LK_MASK_BITS:
            self.bitmask_words = config.native.mask.length
        self.raw = DEFAULT_SETTINGS
        self.raw.softcap = config.native.settings.softcap
        self.raw.vocab_size = config.native.settings.vocab_size

    def __dealloc__(self):
        c.lk_sampler_free(self.native)

    def __enter__(self):
        """Keeps other threads out of a draw that takes several calls."""
        self.unused()
        self.holds, self.holder = self.holds + 1, PyThread_get_thread_ident()

    def __exit__(self, *_):
        self.holds -= 1

    @property
    def report(self):
        if self.unread is not None:
            self.last_report, self.unread = read_report(self), None
        return self.last_report

    cdef inline c.lk_sampler *unused(self) except NULL:
        """Draws release the GIL, so another thread could change the sampler under one."""
        if self.busy or not self.native or (
                self.holds and self.holder != <unsigned long>PyThread_get_thread_ident()):
            raise RuntimeError("this Sampler is in use: by another thread, or twice in one batch")
        return self.native

    cdef inline c.lk_sampler *idle(self) except NULL:
        """The sampler, with all that was drawn for it on a device."""
        self.unused()
        if self.mirror.pending:
            self.catch_up()
        return self.native

    cdef int catch_up(self) except -1:
        cdef char error[c.LK_ERROR_SIZE]
        cdef c.lk_status status
        require_backend()
        self.busy = True
        with nogil:
            status = backend.catch_up(self.native, &self.mirror, self.device, error)
        self.busy = False
        if status == c.LK_ROW_CHANGED:
            raise RuntimeError(f"CUDA failed: {error.decode()}")
        return 0 if status == c.LK_OK else self.changed(status)

    cdef void drop_mirror(self) noexcept:
        memset(&self.mirror, 0, sizeof(self.mirror))
        self.memory = None

    cdef int changed(self, c.lk_status status) except -1:
        if status == c.LK_NO_MEMORY:
            raise MemoryError("no memory for a sampler's history")
        if status != c.LK_OK:
            raise ValueError(f"the history is full: it holds {c.LK_MAX_HISTORY} tokens")
        self.last_report = self.unread = None
        return 0

    def copy(self):
        cdef Chain twin = Chain.__new__(Chain)
        twin.native = c.lk_sampler_copy(self.idle())
        if not twin.native:
            raise MemoryError("no memory for a sampler's history")
        twin.logprobs, twin.final_logprobs, twin.raw = self.logprobs, self.final_logprobs, self.raw
        twin.kind, twin.missing_on_device = self.kind, self.missing_on_device
        twin.seed, twin.bitmask_words = self.seed, self.bitmask_words
        twin.last_report = self.report
        return twin

    def reset(self, seed, prompt):
        cdef cnp.ndarray tokens = token_array(prompt, "prompt")
        cdef uint64_t key = seed_of(seed)
        self.changed(c.lk_sampler_reset(self.unused(), key, ids_of(tokens)))
        self.seed = key
        self.drop_mirror()

    def accept(self, token, control=None):
        cdef int64_t number = integer(token, "token", 0, c.LK_MAX_VOCABULARY - 1)
        cdef double value = 0 if control is None else real(control, "control")
        if value - value != 0:
            raise ValueError(f"control must be finite, got {control}")
        self.changed(c.lk_sampler_accept(self.idle(), number, NULL if control is None else &value))

    def rewind(self, count):
        count = whole_number(count, "the count of tokens to rewind")
        cdef int64_t drawn = c.lk_sampler_history(self.idle()).tokens.count
        count = integer(count, "the count of tokens to rewind", 0, drawn)
        self.changed(c.lk_sampler_rewind(self.native, count))
        cdef int64_t left = c.lk_sampler_history(self.native).prompt.count + drawn - count
        if left < self.mirror.agreed:
            self.mirror.agreed, self.mirror.rewound = left, True

    def history(self):
        """(prompt, tokens, controls)"""
        cdef c.lk_history history = c.lk_sampler_history(self.idle())
        cdef cnp.npy_intp count = history.tokens.count
        # Arrays first: making a list may run finalizers, and so other threads.
        prompt, tokens = widened(history.prompt), widened(history.tokens)
        if not history.controls:
            return prompt, tokens, None
        cdef cnp.ndarray controls = cnp.PyArray_EMPTY(1, &count, cnp.NPY_FLOAT64, 0)
        memcpy(cnp.PyArray_DATA(controls), history.controls, count * sizeof(double))
        return prompt, tokens, controls.tolist()

    cdef Call open(self, logits, mask, logit_bias, errors, bint adjusted):
        cdef Call call = open_call(logits, errors)
        if call.native.rows.count != 1:
            raise ValueError(
                f"a Sampler draws from one row, got shape {shape_of(call.logits)}: "
                "see logitkit.sample_batch"
            )
        self.fit(call)
        call.adjust(None, logit_bias, mask, None)
        call.native.samplers, call.native.adjusted = &self.native, adjusted
        call.torch = None
        return call

    cdef inline int fit(self, Call call) except -1:
        """Checks its own bitmask, and lets the call check another against its vocab_size."""
        if self.raw.vocab_size and not 0 < call.settings.vocab_size < self.raw.vocab_size:
            call.settings.vocab_size = self.raw.vocab_size
        return self.bitmask_words and call.check_bitmask(self.bitmask_words, self.raw.vocab_size)

    cdef inline int claim(self, bint on_device=False) except -1:
        if not on_device:
            self.idle()
        self.unused()
        self.busy = True
        return 0

    def adjust(self, logits, mask, logit_bias):
        """The row after the biases, bans and leading penalties."""
        return self.write(self.open(logits, mask, logit_bias, "raise", False), c.lk_adjust)

    def filter(self, logits, bint adjusted):
        """That row, with -inf for the tokens that the cuts drop."""
        return self.write(self.open(logits, None, None, "raise", adjusted), c.lk_filter_logits)

    cdef object write(self, Call call, transform kernel):
        if call.launch is not None:
            return launch_rows(call, kernel, None, [self]).reshape(-1)
        self.claim()
        try:
            return write_rows(call, kernel, None).reshape(-1)
        finally:
            self.busy = False

    def top_ids(self, logits, k, logit_bias, bint adjusted):
        """The best k of that row, or all its finite tokens."""
        cdef Call call = self.open(logits, None, logit_bias, "raise", adjusted)
        self.claim()
        try:
            ids = leaders(call, c.lk_top_k, min(k, call.native.rows.width), "k")[0]
        finally:
            self.busy = False
        return ids[ids >= 0]

    def count_leaders(self, logits, mask, logit_bias, bint adjusted):
        """How many tokens survive the leading cuts."""
        cdef Call call = self.open(logits, mask, logit_bias, "raise", adjusted)
        cdef int64_t count
        self.claim()
        try:
            call.finish(c.lk_sampler_count_leaders(call.start(), &count))
        finally:
            self.busy = False
        return count

    def sample(self, logits, mask, logit_bias, draw, errors, bint adjusted):
        cdef Call call = self.open(logits, mask, logit_bias, errors, adjusted)
        if call.launch is not None:
            return sample_on_device(call, [self], (), draw)
        cdef double uniform = 0 if draw is None else real(draw, "draw")
        cdef double *uniforms = NULL if draw is None else &uniform
        cdef int64_t token
        cdef c.lk_report report
        self.ask(call, &report, True)
        self.claim()
        try:
            call.finish(c.lk_sampler_sample(call.start(), uniforms, &token, &report))
        finally:
            self.busy = False
        self.take(&report, token)
        return token

    cdef inline int check_logprobs(self, Call call) except -1:
        if self.logprobs > call.native.rows.width:
            raise ValueError(
                f"logprobs must be in [0, {call.native.rows.width}], got {self.logprobs}"
            )
        return 0

    cdef inline int ask(self, Call call, c.lk_report *report, bint final) except -1:
        """Makes room for a report of this kind, if it is the kind wanted."""
        report.k = self.logprobs if self.final_logprobs == final else -1
        self.check_logprobs(call)
        if report.k >= 0:
            report.ids = <int64_t *>call.allocate(2 * report.k, 8)
            report.values = <double *>(report.ids + report.k)
        return 0

    cdef inline int take(self, const c.lk_report *report, int64_t token) except -1:
        cdef int64_t i, count = 0
        self.last_report = self.unread = None
        if report.k >= 0 and token >= 0:
            while count < report.k and report.ids[count] >= 0:
                count += 1
            self.last_report = (
                token, report.logprob, report.rank,
                [report.ids[i] for i in range(count)], [report.values[i] for i in range(count)],
            )
        return 0


cdef cnp.ndarray widened(c.lk_ids tokens):
    cdef cnp.npy_intp i, count = tokens.count
    cdef cnp.ndarray array = cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, 0)
    for i in range(count):
        (<int64_t *>cnp.PyArray_DATA(array))[i] = tokens.ids[i]
    return array


cdef Call open_batch(list chains, logits, errors):
    cdef Call call = open_call(logits, errors)
    if call.native.rows.count != len(chains):
        raise ValueError(
            f"logits must have one row per sampler ({len(chains)}), "
            f"got shape {shape_of(call.logits)}"
        )
    fit_all(call, chains)
    return call


cdef int fit_all(Call call, list chains) except -1:
    for chain in chains:
        if chain is not None:
            (<Chain?>chain).fit(call)
    return 0


cdef int claim_all(Call call, list chains, Py_ssize_t rows_each=1) except -1:
    """Gives the call a sampler for each row. `release_all` must follow, unless this raises."""
    cdef c.lk_sampler **samplers = <c.lk_sampler **>call.allocate(
        len(chains) * rows_each, sizeof(void *)
    )
    cdef Py_ssize_t row, i
    for row in range(len(chains)):
        try:
            (<Chain?>chains[row]).claim(call.launch is not None)
        except BaseException:
            release_all(chains[:row])
            raise
        for i in range(row * rows_each, (row + 1) * rows_each):
            samplers[i] = (<Chain>chains[row]).native
    call.native.samplers = samplers
    return 0


cdef void release_all(list chains) noexcept:
    for chain in chains:
        (<Chain>chain).busy = False


def sample_chains(list chains, logits, mask, errors):
    """One draw for each chain, from its row. If it raises, no chain has changed."""
    cdef Call call = open_batch(chains, logits, errors)
    cdef Py_ssize_t row, count = len(chains)
    call.adjust(None, None, mask, None)
    if call.launch is not None:
        return sample_on_device(call, chains, (count,), None)
    cdef cnp.ndarray tokens = np.full(count, -1, np.int64)
    cdef int64_t *drawn = <int64_t *>cnp.PyArray_DATA(tokens)
    cdef c.lk_report *reports = <c.lk_report *>call.allocate(count, sizeof(c.lk_report))
    for row in range(count):
        (<Chain?>chains[row]).ask(call, &reports[row], True)
    claim_all(call, chains)
    try:
        call.finish(c.lk_sampler_sample(call.start(), NULL, drawn, reports))
    except BaseException:
        for row in range(count):
            c.lk_sampler_rewind(call.native.samplers[row], drawn[row] >= 0)
        raise
    finally:
        release_all(chains)
    for row in range(count):
        (<Chain>chains[row]).take(&reports[row], drawn[row])
    return call.deliver(tokens)


def report_raw(list chains, logits):
    """For the chains that want it, reports on their last token in the model's own distribution.

    None stands for a row to pass over.
    """
    cdef Call call = open_batch(chains, logits, "mark")
    cdef Py_ssize_t row, count = len(chains)
    cdef c.lk_report *reports = <c.lk_report *>call.allocate(count, sizeof(c.lk_report))
    cdef c.lk_settings *settings = <c.lk_settings *>call.allocate(count, sizeof(c.lk_settings))
    cdef int64_t *targets = <int64_t *>call.allocate(count, sizeof(int64_t))
    cdef Chain chain
    for row in range(count):
        settings[row], reports[row].k = DEFAULT_SETTINGS, -1
        if chains[row] is not None:
            chain = chains[row]
            chain.ask(call, &reports[row], False)
            drawn = c.lk_sampler_history(chain.idle()).tokens
            settings[row] = chain.raw
            targets[row] = drawn.ids[drawn.count - 1] if drawn.count else 0
    call.native.settings, call.native.settings_count = settings, count
    call.finish(c.lk_report_tokens(call.start(), targets, reports))
    for row in range(count):
        if reports[row].k >= 0:
            (<Chain>chains[row]).take(&reports[row], targets[row])
