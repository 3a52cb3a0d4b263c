"""Python values into C settings: those of logitkit_settings.h, and those of the process."""

import math
from collections.abc import Mapping

import numpy as np

from logitkit.checks import MAX_ITEMS, bounded_list

from cpython.float cimport PyFloat_AsDouble
from cpython.number cimport PyNumber_Index
from libc.stdint cimport INT64_MAX, UINT64_MAX

cnp.import_array()

SETTING_NAMES = tuple(
    [c.lk_setting_infos[place].name.decode() for place in range(c.SETTING_COUNT)]
)
cdef tuple BOOLEANS = (bool, np.bool_)


def setting_table():
    """(name, type, default, help) for each scalar setting. A default of None means off."""
    cdef c.lk_setting_info info
    table = []
    for place in range(c.SETTING_COUNT):
        info = c.lk_setting_infos[place]
        kind = float if info.kind == c.LK_REAL else int if info.kind == c.LK_INTEGER else bool
        default = kind(info.fallback) if info.least <= info.fallback <= info.most else None
        table.append((SETTING_NAMES[place], kind, default, info.help.decode()))
    return table


cdef double real(object value, str name) except? -1:
    if type(value) is float:
        return <double>value
    try:
        if not isinstance(value, BOOLEANS):
            return PyFloat_AsDouble(value)
    except (TypeError, OverflowError):
        pass
    raise TypeError(f"{name} must be a float, got {value!r}")


cdef object whole_number(object value, str name):
    if type(value) is int:
        return value
    try:
        if not isinstance(value, BOOLEANS):
            return PyNumber_Index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer, got {value!r}")


cdef int64_t integer(object value, str name, int64_t least, int64_t most) except? -1:
    cdef int64_t number
    value = whole_number(value, name)
    try:
        number = value
        if least <= number <= most:
            return number
    except OverflowError:
        pass
    raise ValueError(f"{name} must be in [{least}, {most}], got {value}")


cdef uint64_t seed_of(object value) except? 1:
    if value is None:
        return c.lk_fresh_seed()
    try:
        return whole_number(value, "seed")
    except OverflowError:
        raise ValueError(f"seed must be in [0, {UINT64_MAX}], got {value}") from None


cdef int store_setting(void *settings, int place, object value) except -1:
    """Into an lk_settings or an lk_sampler_config. None leaves the default."""
    cdef const c.lk_setting_info *info = &c.lk_setting_infos[place]
    cdef char *field = <char *>settings + info.offset
    cdef str name = <str>SETTING_NAMES[place]
    cdef double number
    if value is None:
        return 0
    if info.kind == c.LK_REAL:
        number = (<double *>field)[0] = real(value, name)
    elif info.kind == c.LK_INTEGER:
        (<int64_t *>field)[0] = integer(value, name, -INT64_MAX, INT64_MAX)
        number = (<int64_t *>field)[0]
    elif value is True or value is False or isinstance(value, BOOLEANS):
        number = (<int64_t *>field)[0] = <bint>value
    else:
        raise TypeError(f"{name} must be True or False, got {value!r}")
    if not info.least <= number <= info.most:
        raise ValueError(f"{name} must be {info.range.decode()}, got {value!r}")
    return 0


cdef cnp.ndarray token_array(object tokens, str name):
    """Token ids as uint32."""
    if isinstance(tokens, (str, bytes)) or not hasattr(tokens, "__iter__"):
        raise TypeError(f"{name} must be a sequence of token ids, got {tokens!r:.60}")
    cdef list values = bounded_list(tokens, name, c.LK_MAX_HISTORY)
    cdef cnp.npy_intp i, count = len(values)
    cdef cnp.ndarray array = cnp.PyArray_EMPTY(1, &count, cnp.NPY_UINT32, 0)
    cdef uint32_t *ids = <uint32_t *>cnp.PyArray_DATA(array)
    name = f"a token id in {name}"
    for i in range(count):
        ids[i] = integer(values[i], name, 0, c.LK_MAX_VOCABULARY - 1)
    return array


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


cdef list listed(object values, str name, int64_t most):
    if type(values) is list and len(<list>values) <= most:
        return list(values)
    if not isinstance(values, (list, tuple, range)) and not (
            hasattr(values, "tolist") and getattr(values, "ndim", 1)):
        raise TypeError(f"{name} must be a sequence, got {values!r}")
    return bounded_list(values, name, most)


cdef list one_per_row(object value, str name, tuple batch):
    """The flat values of a setting that differs by row, or None for a scalar."""
    if not isinstance(value, (list, tuple, range)) and not getattr(value, "ndim", 0):
        return None
    cdef list values = listed(value, name, max(math.prod(batch), MAX_ITEMS))
    # Objects, so that large seeds are not rounded through float64.
    if len(batch) == 1 and len(values) == batch[0]:
        return values
    table = np.array(values, dtype=object)
    if table.shape != batch and (table.size or 0 not in batch):
        raise ValueError(
            f"{name} must be a scalar or have one value per row, shape {batch}, "
            f"got shape {table.shape}"
        )
    return table.ravel().tolist()


def isa():
    """The instruction set in use: "avx512", "avx2", "neon" or "generic"."""
    return c.lk_isa().decode()


def supported_isas():
    """The instruction sets that this build can run on this CPU, best first."""
    names = []
    while c.lk_supported_isa(len(names)):
        names.append(c.lk_supported_isa(len(names)).decode())
    return tuple(names)


def set_isa(str name not None):
    if name not in supported_isas():
        raise ValueError(
            f"LOGITKIT_ISA must be one of {', '.join(supported_isas())} on this CPU, got {name!r}"
        )
    c.lk_set_isa(name.encode())


def set_num_threads(count):
    """The most threads that one batch uses. None restores the cores that this process may use."""
    c.lk_set_num_threads(0 if count is None else integer(count, "count", 1, c.LK_MAX_THREADS))


def get_num_threads():
    """The most threads that one batch uses."""
    return c.lk_num_threads()


def usable_cores():
    """The cores of this process's affinity mask, within any cgroup CPU quota."""
    return c.lk_usable_cores()


def fold_prompt(seed, prompt):
    """The seed for what follows these token ids, so that prompts do not share their noise."""
    cdef cnp.ndarray tokens = token_array(prompt, "prompt")
    return c.lk_fold_prompt(seed_of(seed), ids_of(tokens).ids, ids_of(tokens).count)


def fresh_seed():
    """Of 52 bits, so that it travels in a float64."""
    return c.lk_fresh_seed() >> 12
