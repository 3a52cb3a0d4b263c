/* The CUDA back end, a library of its own that the Python binding loads on first use.
 *
 * A call whose rows are on LK_CUDA has its buffers and results on the device, and a launch context.
 * Its work is queued on the context's stream, and only `read_slot` waits for it. A bad row gives
 * -1 or NaN, and no status. */
#pragma once

#include "contract/gradient.h"
#include "request.h"

/* DLPack's codes. */
enum { LK_SIGNED, LK_UNSIGNED, LK_FLOATING, LK_BRAIN_FLOATING = 4, LK_BOOLEAN = 6 };

/* A value for each row, at data + row * stride. On the host, it is contiguous. */
typedef struct lk_column {
    const void *data;
    int64_t stride;
    uint8_t code, bits;
    bool on_host;
} lk_column;

typedef enum lk_column_name {
#define LK_COLUMN(kind, name, ...) LK_COLUMN_##name,
    LK_SETTINGS(LK_COLUMN)
#undef LK_COLUMN
        LK_COLUMN_seed,
    LK_COLUMN_step,
    LK_COLUMN_sequence,
    LK_COLUMN_draw,
    LK_COLUMN_target, /* for drafts, `draft_length` a sequence */
    LK_COLUMN_score,
    LK_COLUMN_slot, /* one a sequence */
    LK_COLUMN_COUNT
} lk_column_name;

/* The most that a BatchSampler's slot holds besides its history, its mask and its exempt ids. */
#define LK_SLOT_BIASES 4096
#define LK_SLOT_LIST_BYTES (256 * 1024)

/* Samplers on the device. Slot i has `size` bytes at memory + i * stride. Any bytes between the
 * slots are scratch. */
typedef struct lk_slots {
    uintptr_t memory;
    int64_t count, size, stride;
    int64_t capacity; /* for tokens, the prompt included */
} lk_slots;

/* [row, head, feature] or [head, cell, feature], with strides in items and contiguous features. */
typedef struct lk_heads {
    char *data;
    int64_t strides[2];
} lk_heads;

/* One layer's attention for new tokens, a row each, over keys and values that lie in a pool. */
typedef struct lk_attention {
    lk_heads queries, keys, values, key_pool, value_pool, out;
    lk_dtype dtype; /* of all those */
    int32_t rows, heads, heads_per_key, features;
    /* For each row: its sequence or -1, its position, the new tokens before it in that sequence,
     * which are the rows before it, and the cell for its key and value. */
    const int64_t *sequences, *positions, *earlier, *cells;
    int32_t *cell_table; /* [sequence, position]; the new cells are entered */
    int64_t table_stride;
    int32_t window, chunk; /* 0 is off */
    float scale, softcap;
    const float *sinks; /* NULL, or a logit for each head that takes a share and has no value */
} lk_attention;

typedef struct lk_backend {
    int32_t device_type; /* DLPack's */
    /* The request has passed its checks. */
    lk_status (*run)(lk_call *call, const lk_request *request);

    /* Sets `size` and `stride` to suit this sampler, or with NULL any that fits the limits. */
    void (*size_slots)(lk_slots *slots, const lk_sampler *sampler, int64_t width);
    /* These take the launch context's slots, and no rows. The first writes the history from the
     * token `from` on; with -1 the settings too; and with no sampler it frees the slot. */
    lk_status (*write_slot)(lk_call *call, int64_t slot, const lk_sampler *sampler, int64_t from);
    /* Waits for the device, and replaces the sampler's history from `from` on by the slot's. */
    lk_status (*read_slot)(lk_call *call, int64_t slot, lk_sampler *sampler, int64_t from);
    /* Appends a token under `width` to each of `count` slots, or with no width rewinds them. */
    lk_status (*edit_slots)(lk_call *call, int64_t count, const int64_t *values, int64_t width);

    lk_status (*attend)(lk_call *call, const lk_attention *attention);
    lk_status (*differentiate)(lk_call *call, const lk_gradient *gradient);
    lk_status (*multiply_listed)(lk_call *call, const lk_listed *listed);
    /* Results never depend on it, and tests show that. `cluster_size` thread blocks read each row,
     * or as many as suit the batch if it is 0. `split` launches as on GPUs without clusters. */
    void (*set_shape)(int32_t cluster_size, bool split);
} lk_backend;

struct lk_launch_context {
    const lk_backend *backend;
    int32_t device;
    void *stream;
    /* Memory that is not used again before the stream has passed this call; NULL on failure. */
    void *(*allocate)(void *owner, size_t size);
    void *owner;

    /* Values on the device, which override the call's settings, draws and targets. */
    lk_column columns[LK_COLUMN_COUNT];
    bool seeded, mask_on_host;
    /* A call has the slots of its samplers, or slots in their place. */
    lk_slots slots;
    const int64_t *slot_ids; /* one a sequence, unless they are a column */
    /* lk_sampler_sample writes its reports here, since an lk_report lies in host memory. */
    lk_results reports;
};

static inline bool lk_has_slots(const lk_call *call) {
    return call->rows.device == LK_CUDA && call->launch->slots.count;
}

static inline bool lk_has_column(const lk_call *call, lk_column_name name) {
    return call->rows.device == LK_CUDA && call->launch->columns[name].bits;
}
