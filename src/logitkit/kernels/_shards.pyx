"""The kernels for slices of the vocabulary, which only logitkit.kernels.partial calls."""

import numpy as np

from logitkit.kernels._arrays import to_host

cimport numpy as cnp
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t
from libc.string cimport memcpy

from logitkit.kernels cimport _c as c
from logitkit.kernels._arrays cimport shape_of, zeroed
from logitkit.kernels._call cimport Call, open_call
from logitkit.kernels._results cimport new_result
from logitkit.kernels._settings cimport SETTING_NAMES, integer

cnp.import_array()

# The columns of a table.
cdef int64_t SUMMARY = sizeof(c.lk_shard_summary) // sizeof(double)
cdef int64_t TOKEN = sizeof(c.lk_shard_token) // sizeof(double)


cdef Call open_with(object logits, object settings):
    cdef Call call = open_call(logits, "mark")
    get = settings.get
    call.set_cuts(
        get("temperature"), get("top_k"), get("top_p"), get("min_p"), get("temperature_last")
    )
    call.adjust(get("softcap"), get("logit_bias"), get("mask"), get("vocab_size"))
    return call


def summarise(rows, k, bint weigh, settings, targets=None, ignore_index=-100, query=None):
    """lk_summarise, on the host. `query` is the RoundQuery of a draw."""
    cdef Call call = open_with(rows, settings)
    cdef c.lk_shard_query native = c.lk_shard_query(
        sizeof(c.lk_shard_query), integer(k, "k", 0, c.LK_MAX_VOCABULARY), weigh, False, NULL,
        integer(ignore_index, "ignore_index", INT64_MIN, INT64_MAX), NULL, NULL,
    )
    if targets is not None:
        native.targets = call.targets(targets)
    if query is not None:
        seed, step, sequence = query.noise
        native.draws, native.exactly = call.draws(seed, step, sequence, None), query.exactly
    if query is not None and query.limits is not None:
        limits = np.ascontiguousarray(query.limits, float).reshape(call.native.rows.count, TOKEN)
        native.limits = <c.lk_shard_token *>cnp.PyArray_DATA(limits)
    cdef double *numbers
    table = new_result(call, cnp.NPY_FLOAT64, &numbers, SUMMARY + TOKEN * native.k)
    call.finish(c.lk_summarise(call.start(), &native, numbers))
    return to_host(table)


def combine_tables(list tables, int64_t k):
    """lk_combine."""
    cdef list held = [np.ascontiguousarray(table, np.float64) for table in tables]
    cdef cnp.ndarray part, memory = zeroed(len(held), sizeof(c.lk_shard_table))
    cdef c.lk_shard_table *parts = <c.lk_shard_table *>cnp.PyArray_DATA(memory)
    cdef Py_ssize_t i
    part = held[0]
    cdef tuple batch = shape_of(part)[:part.ndim - 1]
    for i, part in enumerate(held):
        columns = part.shape[part.ndim - 1]
        if shape_of(part)[:part.ndim - 1] != batch or columns < SUMMARY or k < 0:
            raise ValueError(f"parts must be tables of one batch, {batch}, got {shape_of(part)}")
        parts[i].table = <double *>cnp.PyArray_DATA(part)
        parts[i].k = (columns - SUMMARY) // TOKEN
    cdef cnp.ndarray whole = np.empty((*batch, SUMMARY + TOKEN * k))
    c.lk_combine(parts, len(held), cnp.PyArray_SIZE(whole) // (SUMMARY + TOKEN * k), k,
                 <double *>cnp.PyArray_DATA(whole))
    return whole


def sample_listed(y, ids, settings, noise):
    """lk_sample_listed. A row with no token gives column -1."""
    cdef Call call = open_with(y, settings)
    cdef cnp.ndarray tokens = np.ascontiguousarray(ids, np.int64).reshape(shape_of(call.logits))
    cdef int64_t *winners
    columns = new_result(call, cnp.NPY_INT64, &winners)
    cdef c.lk_draw *draws = call.draws(noise[0], noise[1], noise[2], None)
    call.finish(c.lk_sample_listed(
        call.start(), <int64_t *>cnp.PyArray_DATA(tokens), draws, winners
    ))
    return columns


def read_settings(tuple batch, settings):
    """Checks the cuts among `settings`, and gives each as an array of the batch's shape."""
    cdef Call call = open_call(np.empty((*batch, 1), np.float32), "mark")
    cdef const char *field
    cdef int64_t *words
    cdef int64_t row
    cdef int place
    found = {}
    for place in (c.SETTING_temperature, c.SETTING_top_k, c.SETTING_top_p, c.SETTING_min_p,
                  c.SETTING_temperature_last):
        call.set(place, settings.get(SETTING_NAMES[place]))
        kind = c.lk_setting_infos[place].kind
        values = new_result(call, cnp.NPY_FLOAT64 if kind == c.LK_REAL else cnp.NPY_INT64, &words)
        for row in range(call.native.rows.count):
            field = <const char *>&call.native.settings[row if call.row_settings else 0]
            memcpy(words + row, field + c.lk_setting_infos[place].offset, sizeof(int64_t))
        found[SETTING_NAMES[place]] = values != 0 if kind == c.LK_FLAG else values
    return found
