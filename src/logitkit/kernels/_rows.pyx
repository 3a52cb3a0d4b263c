"""Logits that a kernel reads in place."""

import math

cimport cython
cimport numpy as cnp

from logitkit.kernels cimport _c as c
from logitkit.kernels._arrays cimport borrow_logits, borrow_on_device, device_library, device_logits
from logitkit.kernels._settings cimport integer, listed, real, whole_number

cnp.import_array()


@cython.final
cdef class Lease:
    cdef bint expired


@cython.final
cdef class Rows:
    """Borrowed logits: one array, or the weighted sum of several, never stored.

    Every kernel takes Rows in place of an array. Ids from `vocab_size` on are padding.
    """

    def __init__(self, logits, *, vocab_size=None):
        cdef c.lk_dtype dtype
        self.library = device_library(logits)
        array = hold_logits(logits, self.library, "logits", &dtype)
        self.arrays, self.dtypes, self.weights = (array,), (<int>dtype,), (1.0,)
        self.leases = (Lease(),)
        self.requires_grad = getattr(logits, "requires_grad", False)
        if vocab_size is not None:
            self.limit = integer(vocab_size, "vocab_size", 1, width_of(array))

    @staticmethod
    def merged(rows, weights=None, *, vocab_size=None, plausibility=0.0):
        """The weighted sum of arrays or Rows, by the rules of `merge`.

        Their widths may differ if `vocab_size` says where all end. `plausibility` keeps the tokens
        with at least that share of the top probability in the first of them.
        """
        cdef list members = list_of_rows(rows)
        cdef double share = real(plausibility, "plausibility")
        if not 0 <= share <= 1:
            raise ValueError(f"plausibility must be in [0, 1], got {plausibility}")
        if share and is_merged(members[0]):
            raise ValueError("plausibility needs first Rows that are not merged already")
        cdef Rows whole = merge_lazily(members, weights, vocab_size)
        whole.plausibility = share or whole.plausibility
        return whole

    @property
    def buffers(self):
        """The borrowed arrays. On the CPU, bfloat16 from DLPack shows as uint16."""
        self.check()
        return self.arrays

    @property
    def shape(self):
        self.check()
        return tuple(self.arrays[0].shape)

    @property
    def vocab_size(self):
        return self.limit or self.shape[len(self.shape) - 1]

    def expire(self):
        """Say that the memory is about to change: kernels then refuse these rows and all parts."""
        if self.leases:
            (<Lease>self.leases[0]).expired = True
        self.arrays = ()

    def __len__(self):
        self.check()
        array = self.arrays[0]
        return len(array) if array.ndim > 1 else 1

    def __getitem__(self, index):
        if not isinstance(index, slice):
            index = whole_number(index, "a row index")
        self.check()
        cdef Rows part = Rows.__new__(Rows)
        part.arrays = tuple([
            (array if array.ndim > 1 else array[None])[index] for array in self.arrays
        ])
        part.dtypes, part.weights, part.leases = self.dtypes, self.weights, self.leases
        part.limit, part.plausibility, part.library = self.limit, self.plausibility, self.library
        part.requires_grad = self.requires_grad
        return part

    cdef int check(self) except -1:
        if self.leases is None:
            raise TypeError("these Rows were never initialised")
        for lease in self.leases:
            if (<Lease>lease).expired:
                raise ValueError("these logits have expired: their engine has moved on or closed")
        return 0


def on_device(value):
    """Whether the CUDA kernels serve this array, or these Rows."""
    if type(value) is Rows:
        return (<Rows>value).library is not None
    return device_library(value) is not None


def rows_on_host(Rows rows):
    """The same Rows in CPU memory. For those on a device, this waits for it and copies them."""
    if rows.library is None:
        return rows
    cdef c.lk_dtype dtype
    cdef Rows copy = Rows.__new__(Rows)
    copy.arrays = tuple([
        borrow_logits(rows.library.to_cpu(array), "logits", &dtype) for array in rows.buffers
    ])
    copy.dtypes, copy.weights, copy.leases = rows.dtypes, rows.weights, (Lease(),)
    copy.limit, copy.plausibility = rows.limit, rows.plausibility
    return copy


def shard(logits, first_id, full_width):
    """Rows whose column i is token first_id + i, of `full_width`."""
    if type(logits) is Rows:
        raise TypeError("a slice of the vocabulary must be an array, not Rows")
    cdef Rows rows = Rows(logits)
    cdef int64_t width = width_of(rows.arrays[0])
    rows.full_width = integer(full_width, "the vocabulary's width", width, c.LK_MAX_VOCABULARY)
    rows.first_id = integer(first_id, "offset", 0, rows.full_width - width)
    return rows


cdef tuple rows_to_merge(object rows, object weights, bint of_probabilities):
    """(the first of `rows`, their weighted sum)"""
    cdef list members = list_of_rows(rows)
    if of_probabilities and any([is_merged(member) for member in members]):
        raise ValueError('mode="probs" takes no Rows that are merged already')
    return members[0], merge_lazily(members, weights)


cdef object hold_logits(object logits, object library, str name, c.lk_dtype *dtype):
    if library is None:
        return borrow_logits(logits, name, dtype)
    device_logits(borrow_on_device(logits, name), logits, name, dtype)
    return logits.detach() if getattr(logits, "requires_grad", False) else logits


cdef inline Py_ssize_t width_of(object array) except -1:
    return array.shape[array.ndim - 1]


cdef list list_of_rows(object rows):
    if not hasattr(rows, "__len__"):
        raise TypeError(f"rows must be a sequence of arrays, got {type(rows).__name__}")
    if not 1 <= len(rows) <= c.LK_MAX_BUFFERS:
        raise ValueError(f"rows must hold 1 to {c.LK_MAX_BUFFERS} arrays, got {len(rows)}")
    return list(rows)


cpdef list merge_weights(object weights, Py_ssize_t count):
    cdef double weight, total
    if weights is None:
        return [1.0 / count] * count
    cdef list values = [
        real(value, "weights") for value in listed(weights, "weights", c.LK_MAX_BUFFERS)
    ]
    if len(values) != count:
        raise ValueError(f"weights must have one value per row ({count}), got {len(values)}")
    if not all(map(math.isfinite, values)) or not any(values):
        raise ValueError(f"weights must be finite and not all 0, got {values}")
    if min(values) < 0:
        return values
    try:
        total = math.fsum(values)
    except OverflowError:
        raise ValueError(f"weights must have a finite sum, got {values}") from None
    return [weight / total for weight in values]


cdef bint is_merged(object rows) except -1:
    return type(rows) is Rows and ((<Rows>rows).weights != (1.0,) or (<Rows>rows).plausibility)


cdef Rows merge_lazily(list members, object weights, object width=None):
    cdef Rows part, whole = Rows.__new__(Rows)
    cdef c.lk_dtype dtype
    cdef list arrays = [], dtypes = [], factors = [], leases = []
    for member, weight in zip(members, merge_weights(weights, len(members))):
        library = (<Rows>member).library if type(member) is Rows else device_library(member)
        if arrays and library is not whole.library:
            raise ValueError("rows must all be in CPU memory, or all of one library on one GPU")
        whole.library = library
        whole.requires_grad |= <bint>getattr(member, "requires_grad", False)
        if type(member) is Rows:
            part = member
            part.check()
            if part.plausibility and len(members) > 1:
                raise ValueError("Rows with a plausibility cut merge with no others")
            whole.plausibility = part.plausibility
            arrays += part.arrays
            dtypes += part.dtypes
            factors += [weight * inner for inner in part.weights]
            leases += part.leases
            if part.limit and not 0 < whole.limit < part.limit:
                whole.limit = part.limit
        else:
            arrays.append(hold_logits(member, library, "rows", &dtype))
            dtypes.append(<int>dtype)
            factors.append(weight)
    if len(arrays) > c.LK_MAX_BUFFERS:
        raise ValueError(
            f"rows must hold at most {c.LK_MAX_BUFFERS} arrays in all, got {len(arrays)}"
        )
    if width is not None:
        narrowest = min([width_of(array) for array in arrays])
        width = integer(width, "vocab_size", 1, narrowest)
        arrays, whole.limit = [array[..., :width] for array in arrays], min(whole.limit, width)
    for array in arrays:
        if not (cnp.PyArray_SAMESHAPE(array, arrays[0]) if whole.library is None
                else array.shape == arrays[0].shape):
            raise ValueError(
                f"rows must have one shape, got {tuple(arrays[0].shape)} and {tuple(array.shape)}"
            )
    whole.arrays, whole.dtypes, whole.weights = tuple(arrays), tuple(dtypes), tuple(factors)
    whole.leases = (Lease(), *leases)
    return whole
