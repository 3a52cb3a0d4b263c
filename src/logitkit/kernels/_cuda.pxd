# The declarations of common/backend.h.
from libc.stdint cimport int32_t, int64_t, uint8_t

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

    ctypedef struct lk_column:
        const void *data
        int64_t stride
        uint8_t code, bits
        bint on_host

    ctypedef struct lk_device_state:
        int64_t synced, pending
        bint rewound

    ctypedef struct lk_results:
        double *numbers
        int64_t *ranks
        int64_t k
        int64_t *top_ids
        void *top_values
        c.lk_dtype top_dtype

    ctypedef struct lk_backend:
        int32_t device_type
        c.lk_status (*fetch_tokens)(
            c.lk_sampler *, lk_device_state *, int32_t, char *error
        ) noexcept nogil
        void (*set_shape)(int32_t cluster_size, bint split) noexcept

    ctypedef struct lk_launch_context:
        const lk_backend *backend
        int32_t device
        void *stream
        void *(*allocate)(void *owner, size_t size, int64_t sampler) noexcept
        void *owner
        lk_column *columns
        bint seeded, mask_on_host
        lk_device_state **device_states
        lk_results reports
