# The declarations of common/backend.h.
from libc.stdint cimport int32_t, int64_t, uint8_t, uintptr_t

from logitkit.kernels cimport _c as c


cdef extern from "common/backend.h":
    enum:
        LK_SIGNED
        LK_UNSIGNED
        LK_BOOLEAN

    # Those of the settings come first, at their places in lk_setting_infos.
    enum:
        LK_COLUMN_seed
        LK_COLUMN_step
        LK_COLUMN_sequence
        LK_COLUMN_draw
        LK_COLUMN_target
        LK_COLUMN_slot

    ctypedef struct lk_column:
        const void *data
        int64_t stride
        uint8_t code, bits
        bint on_host

    ctypedef struct lk_slots:
        uintptr_t memory
        int64_t count, size, stride, capacity

    ctypedef struct lk_heads:
        char *data
        int64_t strides[2]

    ctypedef struct lk_attention:
        lk_heads queries, keys, values, key_pool, value_pool, out
        c.lk_dtype dtype
        int32_t rows, heads, heads_per_key, features, window, chunk
        const int64_t *sequences
        const int64_t *positions
        const int64_t *earlier
        const int64_t *cells
        int32_t *cell_table
        int64_t table_stride
        float scale, softcap
        const float *sinks

    ctypedef struct lk_strided:
        char *data
        int64_t strides[3]
        c.lk_dtype dtype

    ctypedef struct lk_listed:
        lk_strided matrix, factors, out
        const int64_t *ids
        const int64_t *starts
        int64_t count, k, features

    ctypedef struct lk_results:
        double *numbers
        int64_t *ranks
        int64_t k
        int64_t *top_ids
        void *top_values
        c.lk_dtype top_dtype

    ctypedef struct lk_backend:
        int32_t device_type
        void (*size_slots)(lk_slots *, const c.lk_sampler *, int64_t width) noexcept
        c.lk_status (*write_slot)(c.lk_call *, int64_t, const c.lk_sampler *, int64_t) noexcept
        c.lk_status (*read_slot)(c.lk_call *, int64_t, c.lk_sampler *, int64_t) noexcept nogil
        c.lk_status (*edit_slots)(c.lk_call *, int64_t, const int64_t *, int64_t width) noexcept
        c.lk_status (*attend)(c.lk_call *, const lk_attention *) noexcept
        c.lk_status (*multiply_listed)(c.lk_call *, const lk_listed *) noexcept
        void (*set_shape)(int32_t cluster_size, bint split) noexcept

    ctypedef struct lk_launch_context:
        const lk_backend *backend
        int32_t device
        void *stream
        void *(*allocate)(void *owner, size_t size) noexcept
        void *owner
        lk_column *columns
        bint seeded, mask_on_host
        lk_slots slots
        const int64_t *slot_ids
        lk_results reports
