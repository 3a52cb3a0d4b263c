"""The C sampler, and the kernels that take samplers. logitkit.sampler gives it its public face."""

import numpy as np

from logitkit.kernels._arrays import to_host
from logitkit.kernels.errors import refused_on_device

cimport cython
cimport numpy as cnp
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport isnan
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint64_t
from libc.string cimport memcpy

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda
from logitkit.kernels._arrays cimport borrow_mask, shape_of, zeroed
from logitkit.kernels._call cimport Call, check_bitmask, open_call, raise_failure
from logitkit.kernels._results cimport deliver, new_array, new_reports, new_scalar, row_writer
from logitkit.kernels._results cimport top_tokens, write_rows
from logitkit.kernels._settings cimport SETTING_NAMES, bias_items, ids_of, integer, real, seed_of
from logitkit.kernels._settings cimport store_biases, store_setting, token_array, whole_number
from logitkit.kernels._slots cimport Slots

cnp.import_array()


cdef extern from "api/private.h":
    int32_t lk_sampler_stages(const c.lk_sampler *, c.lk_stage *, int32_t *) noexcept
    c.lk_status lk_log_softmax_after(c.lk_call *, int32_t, const c.lk_output *) noexcept nogil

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
    cdef Slots slots  # None until it draws on a device
    cdef int64_t slot
    cdef int64_t synced  # the tokens that the slot has too; -1 before it has the settings
    cdef int64_t pending  # at most this many more were drawn there
    cdef bint is_stale  # the slot may have tokens past those, which the host has dropped
    cdef size_t claimed_at  # the tokens that it had when the current call began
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
        if config.native.mask.kind == c.LK_MASK_BITS:
            self.bitmask_words = config.native.mask.length
        self.raw = c.lk_default_settings()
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
            self.last_report, self.unread = self.read_report(), None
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
        if self.pending:
            self.busy = True
            try:
                self.slots.read(self.slot, self.native, self.synced)
            finally:
                self.busy = False
            self.synced, self.pending = self.count_tokens(), 0
        return self.native

    cdef inline int64_t count_tokens(self) noexcept:
        cdef c.lk_history history = c.lk_sampler_history(self.native)
        return history.prompt.count + history.tokens.count

    @property
    def length(self):
        """Its tokens, the prompt included."""
        self.idle()
        return self.count_tokens()

    @property
    def steps(self):
        """Those after the prompt."""
        return c.lk_sampler_history(self.idle()).tokens.count

    cdef int update_slot(self, Call call) except -1:
        if self.is_stale or self.synced != self.count_tokens():
            self.slots.write(call, self.slot, self.native, self.synced)
            self.synced, self.is_stale = self.count_tokens(), False
        return 0

    cdef int use_slot(self, Call call, int64_t index, int64_t more) except -1:
        """For the call's sequence at this index. It moves to a slot of its own if it must."""
        cdef cuda.lk_launch_context *context = &call.launch.context
        cdef Slots slots = self.slots
        if (slots is None or slots.device != context.device
                or self.count_tokens() + self.pending + more > slots.native.capacity):
            length = self.length + more
            if length > c.LK_MAX_HISTORY:
                self.changed(c.LK_BAD_ARGUMENT)
            slots = Slots.__new__(Slots)
            slots.allocate(call, self.native, 1, min(length * 3 // 2 + 1024, c.LK_MAX_HISTORY))
            self.slots, self.slot, self.synced, self.is_stale = slots, 0, -1, True
        self.update_slot(call)
        self.pending += more
        if not index:  # The call's slots lie anywhere, so their numbers are their addresses.
            context.slots = cuda.lk_slots(0, INT64_MAX, 1, 1, 0)
            context.slot_ids = <int64_t *>call.allocate(call.native.rows.count, sizeof(int64_t))
        context.slots.capacity = max(context.slots.capacity, slots.native.capacity)
        (<int64_t *>context.slot_ids)[index] = slots.native.memory + self.slot * slots.native.stride
        return call.keep(slots)

    def check(self, int64_t width, int64_t vocab_size):
        """Raises as a draw from such rows would."""
        cdef char error[c.LK_ERROR_SIZE]
        if c.lk_sampler_check(self.unused(), width, vocab_size, error) != c.LK_OK:
            raise ValueError(error.decode())
        check_bitmask(self.bitmask_words, min(vocab_size, self.raw.vocab_size or vocab_size))

    def has_slot(self, Slots slots, int64_t slot):
        return self.slots is slots and self.slot == slot

    def take_slot(self, Slots slots, int64_t slot):
        """Makes that slot ready to draw one token for it."""
        if self.slots is not slots or self.slot != slot:
            slots.write(slots.open(), slot, self.idle(), -1)
            self.slots, self.slot, self.is_stale = slots, slot, False
            self.synced = self.count_tokens()
        elif self.is_stale or self.synced != self.count_tokens():
            self.update_slot(slots.open())
        self.last_report = self.unread = None
        self.pending += 1

    def leave_slot(self):
        self.idle()
        self.slots = None

    def reread_slot(self):
        """For a slot that may have been rewound, and drawn from any number of times."""
        self.synced, self.pending = c.lk_sampler_history(self.unused()).prompt.count, 1

    cdef int changed(self, c.lk_status status) except -1:
        raise_failure(status, NULL)
        if status != c.LK_OK:
            raise ValueError(f"the history is full: it holds {c.LK_MAX_HISTORY} tokens")
        self.last_report = self.unread = None
        self.synced, self.is_stale = min(self.synced, self.count_tokens()), True
        return 0

    def copy(self):
        cdef Chain twin = Chain.__new__(Chain)
        twin.native = c.lk_sampler_copy(self.idle())
        if not twin.native:
            raise MemoryError("no memory for a sampler's history")
        twin.logprobs, twin.final_logprobs, twin.raw = self.logprobs, self.final_logprobs, self.raw
        twin.kind, twin.seed, twin.bitmask_words = self.kind, self.seed, self.bitmask_words
        twin.last_report = self.report
        return twin

    def reset(self, seed, prompt):
        cdef cnp.ndarray tokens = token_array(prompt, "prompt")
        cdef uint64_t key = seed_of(seed)
        self.changed(c.lk_sampler_reset(self.unused(), key, ids_of(tokens)))
        self.seed, self.slots, self.pending = key, None, 0

    def accept(self, token, mu=None):
        cdef int64_t number = integer(token, "token", 0, c.LK_MAX_VOCABULARY - 1)
        cdef double value = 0 if mu is None else real(mu, "control")
        if value - value != 0:
            raise ValueError(f"control must be finite, got {mu}")
        self.changed(c.lk_sampler_accept(self.idle(), number, NULL if mu is None else &value))

    def rewind(self, count):
        count = whole_number(count, "the count of tokens to rewind")
        cdef int64_t drawn = c.lk_sampler_history(self.idle()).tokens.count
        count = integer(count, "the count of tokens to rewind", 0, drawn)
        self.changed(c.lk_sampler_rewind(self.native, count))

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
        call.native.samplers, call.native.adjusted, call.torch = &self.native, adjusted, None
        return call

    cdef inline int fit(self, Call call) except -1:
        """Checks its own bitmask, and lets the call check another against its vocab_size."""
        if self.raw.vocab_size and not 0 < call.settings.vocab_size < self.raw.vocab_size:
            call.settings.vocab_size = self.raw.vocab_size
        return self.bitmask_words and call.check_bitmask(self.bitmask_words, self.raw.vocab_size)

    cdef inline int claim(self, Call call, int64_t index, int64_t rows) except -1:
        """Marks it busy, with its history up to date where the call's logits lie."""
        if call.launch is None:
            self.idle()
        else:
            self.unused()
            self.use_slot(call, index, rows)
        self.unused()
        self.busy = True
        return 0

    def adjust(self, logits, mask, logit_bias):
        """The row after the biases, bans and leading penalties."""
        return self.write(self.open(logits, mask, logit_bias, "raise", False), c.lk_adjust)

    def filter(self, logits, bint adjusted):
        """That row, with -inf for the tokens that the cuts drop."""
        return self.write(self.open(logits, None, None, "raise", adjusted), c.lk_filter_logits)

    cdef object write(self, Call call, row_writer kernel):
        self.claim(call, 0, 1)
        try:
            return write_rows(call, kernel, None).reshape(-1)
        finally:
            self.busy = False

    def stages(self):
        """The names of those that run: the leading penalties, and the rest."""
        cdef c.lk_stage stages[c.LK_STAGE_COUNT]
        cdef int32_t early, i, count = lk_sampler_stages(self.unused(), stages, &early)
        names = [STAGES[<int>stages[i]] for i in range(count)]
        return names[:early], names[early:]

    def log_softmax_after(self, logits, int32_t count, mask, logit_bias, bint adjusted):
        """What its first `count` stages leave of a row in CPU memory, in float64."""
        cdef Call call = self.open(logits, mask, logit_bias, "raise", adjusted)
        cdef c.lk_output out = c.lk_output(c.lk_layout(NULL, 0, NULL), c.LK_FLOAT64)
        result = new_array(call, (call.native.rows.width,), cnp.NPY_FLOAT64, &out.layout.data)
        self.claim(call, 0, 1)
        try:
            call.finish(lk_log_softmax_after(call.start(), count, &out))
        finally:
            self.busy = False
        return result

    def top_ids(self, logits, k, logit_bias, bint adjusted):
        """The best k of that row, or all its finite tokens."""
        cdef Call call = self.open(logits, None, logit_bias, "raise", adjusted)
        self.claim(call, 0, 1)
        try:
            ids = top_tokens(call, min(k, call.native.rows.width), False)[0]
        finally:
            self.busy = False
        return ids[ids >= 0]

    def count_survivors(self, logits, mask, logit_bias, bint adjusted):
        """How many tokens survive the leading cuts."""
        cdef Call call = self.open(logits, mask, logit_bias, "raise", adjusted)
        cdef int64_t count
        self.claim(call, 0, 1)
        try:
            call.finish(c.lk_sampler_count_leaders(call.start(), &count))
        finally:
            self.busy = False
        return count

    def sample(self, logits, mask, logit_bias, draw, errors, bint adjusted):
        cdef Call call = self.open(logits, mask, logit_bias, errors, adjusted)
        cdef double *uniform = NULL
        if draw is not None:
            uniform = &call.draws(None, None, None, draw).uniform
        cdef int64_t *token
        result = new_scalar(call, cnp.NPY_INT64, &token)
        if self.logprobs >= 0:
            sample_into(call, (self,), uniform, token)
        else:  # The batch's bookkeeping would cost 100 ns.
            self.claim(call, 0, 1)
            try:
                call.finish(c.lk_sampler_sample(call.start(), uniform, token, NULL))
            finally:
                self.busy = False
        return token[0] if result is None else result

    cdef int keep_report(self, const c.lk_report *report, int64_t token) except -1:
        cdef int64_t i, count = 0
        if token >= 0:
            while count < report.k and report.ids[count] >= 0:
                count += 1
            self.last_report = (
                token, report.logprob, report.rank,
                [report.ids[i] for i in range(count)], [report.values[i] for i in range(count)],
            )
        return 0

    cdef object read_report(self):
        """The report on a draw that was made on a device; None if its row was refused."""
        arrays, row = self.unread
        drawn = c.lk_sampler_history(self.idle()).tokens
        arrays[:] = [to_host(array) for array in arrays]  # once for the whole batch
        logprob, rank, ids, values = [array[row] for array in arrays]
        if np.isnan(logprob):
            return None
        count = np.count_nonzero(ids[:self.logprobs] >= 0)
        return (
            drawn.ids[drawn.count - 1], float(logprob), int(rank),
            ids[:count].tolist(), values[:count].tolist(),
        )


cdef cnp.ndarray widened(c.lk_ids tokens):
    cdef cnp.npy_intp i, count = tokens.count
    cdef cnp.ndarray array = cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, 0)
    for i in range(count):
        (<int64_t *>cnp.PyArray_DATA(array))[i] = tokens.ids[i]
    return array


cdef Call open_batch(tuple chains, logits, errors):
    cdef Call call = open_call(logits, errors)
    if call.native.rows.count != len(chains):
        raise ValueError(
            f"logits must have one row per sampler ({len(chains)}), "
            f"got shape {shape_of(call.logits)}"
        )
    fit_all(call, chains)
    return call


cdef int fit_all(Call call, tuple chains) except -1:
    for chain in chains:
        if chain is not None:
            (<Chain?>chain).fit(call)
    return 0


cdef int claim_all(Call call, tuple chains) except -1:
    """Gives each chain an equal share of the rows. `release` must follow, unless this raises."""
    cdef Py_ssize_t row, i, count = len(chains), rows = call.native.rows.count
    cdef Py_ssize_t share = rows // count if rows > count else 1
    cdef c.lk_sampler **samplers = <c.lk_sampler **>call.allocate(rows, sizeof(void *))
    cdef Chain chain
    for i in range(count):
        try:
            chain = <Chain?>chains[i]
            chain.claim(call, i, share)
        except BaseException:
            release(chains[:i])
            raise
        chain.claimed_at = c.lk_sampler_history(chain.native).tokens.count
        for row in range(i * share, (i + 1) * share):
            samplers[row] = chain.native
    call.native.samplers = samplers
    return 0


cdef void release(tuple chains) noexcept:
    for chain in chains:
        (<Chain>chain).busy = False


cdef void roll_back(tuple chains) noexcept:
    """Forgets what a call that failed has recorded in the claimed chains."""
    cdef Chain chain
    for chain in chains:
        c.lk_sampler_rewind(
            chain.native, c.lk_sampler_history(chain.native).tokens.count - chain.claimed_at
        )


cdef int64_t most_logprobs(Call call, tuple chains) except -2:
    """-1 if no chain wants a report."""
    cdef int64_t most = -1
    for chain in chains:
        if chain is not None:
            most = max(most, (<Chain?>chain).logprobs)
    if most > call.native.rows.width:
        raise ValueError(f"logprobs must be in [0, {call.native.rows.width}], got {most}")
    return most


cdef c.lk_report *host_reports(Call call, tuple chains, bint final) except NULL:
    """Room for the chains that want this kind of report."""
    cdef c.lk_report *reports = <c.lk_report *>call.allocate(len(chains), sizeof(c.lk_report))
    cdef Chain chain
    cdef int64_t row, k
    for row, chain in enumerate(chains):
        k = chain.logprobs if chain is not None and chain.final_logprobs == final else -1
        reports[row].k = k
        if k >= 0:
            reports[row].ids = <int64_t *>call.allocate(2 * k, 8)
            reports[row].values = <double *>(reports[row].ids + k)
    return reports


cdef int sample_into(Call call, tuple chains, const double *uniforms, int64_t *tokens) except -1:
    cdef int64_t k = most_logprobs(call, chains)
    cdef c.lk_report *reports = NULL
    cdef Chain chain
    cdef Py_ssize_t row
    arrays = None
    if k >= 0 and call.launch is not None:
        arrays = list(new_reports(call, (len(chains),), k, &call.launch.context.reports))
    elif k >= 0:
        reports = host_reports(call, chains, True)
    claim_all(call, chains)
    try:
        call.finish(c.lk_sampler_sample(call.start(), uniforms, tokens, reports))
    except BaseException:
        roll_back(chains)
        raise
    finally:
        release(chains)
    for row, chain in enumerate(chains):
        chain.last_report = chain.unread = None
        if arrays is not None and chain.logprobs >= 0:
            chain.unread = (arrays, row)
        elif reports and reports[row].k >= 0:
            chain.keep_report(&reports[row], tokens[row])
    return 0


def sample_chains(chains, logits, mask, errors):
    """One draw for each chain, from its row. If it raises, no chain has changed."""
    chains = tuple(chains)
    cdef Call call = open_batch(chains, logits, errors)
    cdef int64_t *tokens
    call.adjust(None, None, mask, None)
    result = new_array(call, (len(chains),), cnp.NPY_INT64, &tokens)
    sample_into(call, chains, NULL, tokens)
    return deliver(call, result)


def report_raw(chains, logits):
    """For the chains that want it, reports on their last token in the model's own distribution.

    None stands for a row to pass over.
    """
    chains = tuple(chains)
    cdef Call call = open_batch(chains, logits, "mark")
    cdef Py_ssize_t row, count = len(chains)
    most_logprobs(call, chains)
    cdef c.lk_report *reports = host_reports(call, chains, False)
    cdef c.lk_settings *settings = <c.lk_settings *>call.allocate(count, sizeof(c.lk_settings))
    cdef int64_t *targets = <int64_t *>call.allocate(count, sizeof(int64_t))
    cdef Chain chain
    for row in range(count):
        settings[row] = c.lk_default_settings()
        if chains[row] is not None:
            chain = chains[row]
            drawn = c.lk_sampler_history(chain.idle()).tokens
            settings[row] = chain.raw
            targets[row] = drawn.ids[drawn.count - 1] if drawn.count else 0
    call.native.settings, call.native.settings_count = settings, count
    call.finish(c.lk_report_tokens(call.start(), targets, reports))
    for row in range(count):
        if reports[row].k >= 0:
            (<Chain>chains[row]).keep_report(&reports[row], targets[row])


def verify_chains(chains, logits, tokens, bint by_ratio, draft_logits, mask=None, errors="raise"):
    """The tokens that each chain records, [chains, draft length + 1], padded with -1.

    If it raises, no chain has changed.
    """
    chains = tuple(chains)
    cdef Call call = open_call(logits, errors)
    fit_all(call, chains)
    call.adjust(None, None, mask, None)
    cdef c.lk_drafts *drafts = call.drafts(len(chains), tokens, by_ratio, draft_logits)
    cdef int64_t *recorded
    result = new_array(call, (len(chains), drafts.length + 1), cnp.NPY_INT64, &recorded)
    claim_all(call, chains)
    try:
        call.finish(c.lk_verify(call.start(), drafts, recorded))
    except BaseException:
        roll_back(chains)
        raise
    finally:
        release(chains)
    for chain in chains:
        (<Chain>chain).last_report = (<Chain>chain).unread = None
    return result


def best_extensions(chains, logits, list scores, k, mask):
    """The k best (score, log-probability, beam, token) over all beams, or all that are finite.

    Each beam has a row, a score so far, and a chain with its history. It waits for a device.
    """
    chains = tuple(chains)
    cdef Call call = open_batch(chains, logits, "raise")
    cdef Py_ssize_t row, count = len(chains)
    cdef int64_t wanted = integer(k, "k", 1, c.LK_MAX_VOCABULARY)
    cdef int64_t each = min(wanted, call.native.rows.width)
    if len(scores) != count:
        raise ValueError(f"scores must have one value per beam ({count}), got {len(scores)}")
    cdef cnp.ndarray so_far = np.array([real(score, "scores") for score in scores], np.float64)
    cdef double *totals = <double *>cnp.PyArray_DATA(so_far)
    cdef c.lk_extension *found
    call.adjust(None, None, mask, None)
    result = new_array(call, (count * each, sizeof(c.lk_extension) // 8), cnp.NPY_INT64, &found)
    claim_all(call, chains)
    try:
        call.finish(c.lk_beam_step(call.start(), totals, each, found))
    finally:
        release(chains)
    result = to_host(result)
    found = <c.lk_extension *>cnp.PyArray_DATA(result)
    if count and isnan(found.score):
        raise refused_on_device(found.beam)
    return [
        (found[row].score, found[row].logprob, found[row].beam, found[row].token)
        for row in range(min(wanted, count * each))
        if found[row].token >= 0
    ]
