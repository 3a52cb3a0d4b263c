# The kernels for slices of the vocabulary, which only logitkit.kernels.partial calls.
import numpy as np

cimport numpy as cnp
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t
from libc.string cimport memcpy

from logitkit.kernels cimport _c as c


# The columns of a table.
cdef int64_t SUMMARY = sizeof(c.lk_shard_summary) // sizeof(double)
cdef int64_t TOKEN = sizeof(c.lk_shard_token) // sizeof(double)


def shard(logits, first_id, full_width):
    """Rows whose column i is token first_id + i, of `full_width`."""
    if type(logits) is Rows:
        raise TypeError("a slice of the vocabulary must be an array, not Rows")
    cdef Rows rows = Rows(logits)
    cdef int64_t width = width_of(rows.arrays[0])
    rows.full_width = integer(full_width, "the vocabulary's width", width, c.LK_MAX_VOCABULARY)
    rows.first_id = integer(first_id, "offset", 0, rows.full_width - width)
    return rows


cdef Call open_with(object logits, object settings):
    cdef Call call = open_call(logits, "mark")
    if call.launch is not None:
        raise TypeError("this kernel takes logits in CPU memory")
    get = settings.get
    set_cuts(
        call, get("temperature"), get("top_k"), get("top_p"), get("min_p"), get("temperature_last")
    )
    call.adjust(get("softcap"), get("logit_bias"), get("mask"), get("vocab_size"))
    return call


def summarise(rows, k, bint weigh, settings, targets=None, ignore_index=-100, noise=None,
              limits=None, bint exactly=False):
    """lk_summarise. `noise` is (seed, step, sequence)."""
    cdef Call call = open_with(rows, settings)
    cdef c.lk_shard_query query = c.lk_shard_query(
        sizeof(c.lk_shard_query), integer(k, "k", 0, c.LK_MAX_VOCABULARY), weigh, exactly, NULL,
        integer(ignore_index, "ignore_index", INT64_MIN, INT64_MAX), NULL, NULL,
    )
    if targets is not None:
        targets = target_ids(call, targets)
        query.targets = <int64_t *>cnp.PyArray_DATA(targets)
    if noise is not None:
        query.draws = draws_of(call, noise[0], noise[1], noise[2], None)
    if limits is not None:
        limits = np.ascontiguousarray(limits, np.float64).reshape(call.native.rows.count, TOKEN)
        query.limits = <c.lk_shard_token *>cnp.PyArray_DATA(limits)
    cdef cnp.ndarray table = call.new_result(cnp.NPY_FLOAT64, SUMMARY + TOKEN * query.k)
    call.finish(c.lk_summarise(call.start(), &query, <double *>cnp.PyArray_DATA(table)))
    return table


def combine_tables(list tables, int64_t k):
    """lk_combine."""
    cdef list held = [np.ascontiguousarray(table, np.float64) for table in tables]
    cdef cnp.ndarray part, memory = zeroed(len(held), sizeof(c.lk_shard_table))
    cdef c.lk_shard_table *parts = <c.lk_shard_table *>cnp.PyArray_DATA(memory)
    cdef Py_ssize_t i
    part = held[0]
    cdef tuple batch = shape_of(part)[:part.ndim - 1]
    for i, part in enumerate(held):
        if shape_of(part)[:part.ndim - 1] != batch or width_of(part) < SUMMARY or k < 0:
            raise ValueError(f"parts must be tables of one batch, {batch}, got {shape_of(part)}")
        parts[i].table = <double *>cnp.PyArray_DATA(part)
        parts[i].k = (width_of(part) - SUMMARY) // TOKEN
    cdef cnp.ndarray whole = np.empty((*batch, SUMMARY + TOKEN * k))
    c.lk_combine(parts, len(held), cnp.PyArray_SIZE(whole) // (SUMMARY + TOKEN * k), k,
                 <double *>cnp.PyArray_DATA(whole))
    return whole


def sample_listed(y, ids, settings, noise):
    """lk_sample_listed. A row with no token gives column -1."""
    cdef Call call = open_with(y, settings)
    cdef cnp.ndarray tokens = np.ascontiguousarray(ids, np.int64).reshape(shape_of(call.logits))
    cdef cnp.ndarray columns = call.new_result(cnp.NPY_INT64)
    cdef c.lk_draw *draws = draws_of(call, noise[0], noise[1], noise[2], None)
    call.finish(c.lk_sample_listed(
        call.start(), <int64_t *>cnp.PyArray_DATA(tokens), draws,
        <int64_t *>cnp.PyArray_DATA(columns),
    ))
    return columns


def fresh_seed():
    """Of 52 bits, so that it travels in a float64."""
    return c.lk_fresh_seed() >> 12


def read_settings(tuple batch, settings):
    """Checks the cuts among `settings`, and gives each as an array of the batch's shape."""
    cdef Call call = open_call(np.empty((*batch, 1), np.float32), "mark")
    cdef const char *field
    cdef cnp.ndarray values
    cdef int64_t row
    cdef int place
    found = {}
    for place in (c.SETTING_temperature, c.SETTING_top_k, c.SETTING_top_p, c.SETTING_min_p,
                  c.SETTING_temperature_last):
        call.set(place, settings.get(SETTING_NAMES[place]))
        kind = c.lk_setting_infos[place].kind
        values = call.new_result(cnp.NPY_FLOAT64 if kind == c.LK_REAL else cnp.NPY_INT64)
        for row in range(call.native.rows.count):
            field = <const char *>&call.native.settings[row if call.row_settings else 0]
            memcpy(<int64_t *>cnp.PyArray_DATA(values) + row,
                   field + c.lk_setting_infos[place].offset, sizeof(int64_t))
        found[SETTING_NAMES[place]] = values != 0 if kind == c.LK_FLAG else values
    return found
