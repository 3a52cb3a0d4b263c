# The declarations of cuda/backend.h.
from libc.stdint cimport int32_t, int64_t, uint8_t

from logitkit.kernels cimport _c as c


cdef extern from "sampler/sampler.h" nogil:
    const char *lk_missing_on_device(const c.lk_sampler *sampler)


cdef extern from "cuda/backend.h":
    ctypedef enum lk_operation:
        LK_OP_SAMPLE
        LK_OP_ARGMAX
        LK_OP_TOP_K
        LK_OP_TOP_LOGPROBS
        LK_OP_LOGSUMEXP
        LK_OP_ENTROPY
        LK_OP_NLL
        LK_OP_REPORT
        LK_OP_VERIFY
        LK_OP_BEAM
        LK_OP_ADJUST
        LK_OP_FILTER
        LK_OP_LOG_SOFTMAX
        LK_OP_MERGE_PROBS

    enum:
        LK_SIGNED
        LK_UNSIGNED
        LK_FLOATING
        LK_BOOLEAN

    # Those of the settings come first, at their places in lk_setting_infos.
    enum:
        LK_COLUMN_seed
        LK_COLUMN_step
        LK_COLUMN_sequence
        LK_COLUMN_draw
        LK_COLUMN_target
        LK_COLUMN_score

    ctypedef struct lk_column:
        const void *data
        int64_t stride
        uint8_t code, bits
        bint on_host

    ctypedef struct lk_mirror:
        char *memory
        int64_t agreed, pending
        bint rewound

    ctypedef struct lk_results:
        int64_t *tokens
        double *numbers
        int64_t *ranks
        int64_t *top_ids
        void *top_values
        c.lk_output rows

    ctypedef struct lk_request:
        lk_operation operation
        int32_t device
        void *stream
        void *(*allocate)(void *owner, size_t size, int64_t sampler) noexcept
        void *owner
        lk_column *columns
        const c.lk_draw *draws
        bint seeded, mask_on_host
        int64_t k, ignore_index
        lk_mirror **mirrors
        int64_t draft_length
        bint by_ratio
        const c.lk_buffer *draft_logits
        lk_results results

    ctypedef struct lk_backend:
        int32_t device_type
        c.lk_status (*run)(c.lk_call *call, const lk_request *request) noexcept
        c.lk_status (*catch_up)(c.lk_sampler *, lk_mirror *, int32_t, char *error) noexcept nogil
        void (*set_shape)(int32_t team, bint split) noexcept
