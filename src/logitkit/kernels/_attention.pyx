"""The attention of the transformers engine's captured passes."""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from logitkit.kernels cimport _cuda as cuda
from logitkit.kernels._call cimport Call, open_on_device
from logitkit.kernels._dlpack cimport Tensor

cnp.import_array()

cdef int MAX_FEATURES = 256


cdef cuda.lk_heads heads_of(Call call, object array, Tensor like) except *:
    cdef Tensor tensor = call.launch.borrow(array, "attention's arrays")
    cdef cnp.ndarray view = tensor.view
    cdef cuda.lk_heads heads
    cdef int64_t size = tensor.bits // 8, axis
    heads.data = <char *>cnp.PyArray_DATA(view)
    cdef bint is_aligned = <size_t>heads.data % (4 * size) == 0 and view.strides[2] == size
    for axis in range(2):
        heads.strides[axis] = view.strides[axis] // size if view.shape[axis] > 1 else 0
        is_aligned &= heads.strides[axis] % 4 == 0
    if not is_aligned or tensor.dtype != like.dtype or view.shape[2] != like.view.shape[2]:
        raise ValueError("its queries, keys and values differ in type or size, or are not aligned")
    return heads


cdef char *address_of(Call call, object array) except NULL:
    return <char *>cnp.PyArray_DATA(call.launch.borrow(array, "attention's arrays").view)


def attend(arrays, places, cell_table, sinks, int window, int chunk, double scale, double softcap):
    """As lk_attention describes it. `places` has its four int64 columns, as contiguous rows."""
    queries, keys, values, key_pool, value_pool, out = arrays
    cdef Call call = open_on_device(queries)
    cdef Tensor like = call.launch.borrow(queries, "queries")
    cdef cuda.lk_attention layer
    layer.rows, layer.heads, layer.features = queries.shape
    if layer.features % 4 or layer.features > MAX_FEATURES or like.bits > 32:
        raise ValueError(f"its heads have {layer.features} features of {queries.dtype}")
    layer.dtype, layer.heads_per_key = like.dtype, layer.heads // keys.shape[1]
    layer.queries, layer.out = heads_of(call, queries, like), heads_of(call, out, like)
    layer.keys, layer.values = heads_of(call, keys, like), heads_of(call, values, like)
    layer.key_pool = heads_of(call, key_pool, like)
    layer.value_pool = heads_of(call, value_pool, like)
    layer.sequences = <int64_t *>address_of(call, places)
    layer.positions = layer.sequences + layer.rows
    layer.earlier, layer.cells = layer.positions + layer.rows, layer.positions + 2 * layer.rows
    layer.cell_table = <int32_t *>address_of(call, cell_table)
    layer.table_stride = cell_table.shape[1]
    layer.window, layer.chunk, layer.scale, layer.softcap = window, chunk, scale, softcap
    layer.sinks = NULL if sinks is None else <float *>address_of(call, sinks)
    call.finish(call.launch.context.backend.attend(&call.native, &layer))
