/* The CUDA back end, a library of its own that the Python binding loads on first use.
 *
 * A call whose rows are on LK_CUDA has its buffers and results on the device, and a launch context.
 * Its work is queued on the context's stream, and only `fetch_tokens` waits for it. A bad row gives
 * -1 or NaN, and no status. */
#pragma once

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
    LK_COLUMN_COUNT
} lk_column_name;

/* A sampler's copy on the device. */
typedef struct lk_device_state {
    char *memory;
    size_t history;  /* where the tokens' count lies in it */
    int64_t room;    /* for tokens */
    int64_t synced;  /* the tokens that both have */
    int64_t pending; /* at most this many more were drawn on the device */
    bool rewound;    /* the device has tokens past `synced` that the host has dropped */
} lk_device_state;

typedef struct lk_backend {
    int32_t device_type; /* DLPack's */
    /* The request has passed its checks. */
    lk_status (*run)(lk_call *call, const lk_request *request);
    /* Waits for the device, and records in the sampler what was drawn there. */
    lk_status (*fetch_tokens)(lk_sampler *sampler, lk_device_state *state, int32_t device,
                              char error[LK_ERROR_SIZE]);
    /* Results never depend on it, and tests show that. `cluster_size` thread blocks read each row,
     * or as many as suit the batch if it is 0. `split` launches as on GPUs without clusters. */
    void (*set_shape)(int32_t cluster_size, bool split);
} lk_backend;

struct lk_launch_context {
    const lk_backend *backend;
    int32_t device;
    void *stream;
    /* Memory that is not used again before the stream has passed this call; NULL on failure. For a
     * `sampler` other than -1, it lives on as that one's device state. */
    void *(*allocate)(void *owner, size_t size, int64_t sampler);
    void *owner;

    /* Values on the device, which override the call's settings, draws and targets. */
    lk_column columns[LK_COLUMN_COUNT];
    bool seeded, mask_on_host;
    lk_device_state **device_states; /* one for each of the call's samplers */
    /* lk_sampler_sample writes its reports here, since an lk_report lies in host memory. */
    lk_results reports;
};

static inline bool lk_has_column(const lk_call *call, lk_column_name name) {
    return call->rows.device == LK_CUDA && call->launch->columns[name].bits;
}
