/* What the Python binding asks of the CUDA library, which it loads on first use.
 *
 * A request goes with an lk_call whose buffers lie on the device. Work is queued on the caller's
 * stream, and only `catch_up` waits for it. */
#pragma once

#include <stdbool.h>

#include "logitkit.h"

typedef enum lk_operation {
    LK_OP_SAMPLE,
    LK_OP_ARGMAX,
    LK_OP_TOP_K,
    LK_OP_TOP_LOGPROBS,
    LK_OP_LOGSUMEXP,
    LK_OP_ENTROPY,
    LK_OP_NLL,
    LK_OP_REPORT,
    LK_OP_VERIFY,
    LK_OP_BEAM,
    /* These write whole rows. */
    LK_OP_ADJUST,
    LK_OP_FILTER,
    LK_OP_LOG_SOFTMAX,
    LK_OP_MERGE_PROBS
} lk_operation;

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
typedef struct lk_mirror {
    char *memory;
    size_t history;  /* where the tokens' count lies in it */
    int64_t room;    /* for tokens */
    int64_t agreed;  /* the tokens that both have */
    int64_t pending; /* at most this many more were drawn on the device */
    bool rewound;    /* the device has tokens past `agreed` that the host has dropped */
} lk_mirror;

/* Where results go, on the device. */
typedef struct lk_results {
    int64_t *tokens;
    double *numbers; /* the sum, or a token's log-probability; a beam's score */
    int64_t *ranks;  /* or beams */
    int64_t *top_ids;
    void *top_values; /* a beam's log-probabilities */
    lk_output rows;   /* its dtype is also that of `top_values` */
} lk_results;

typedef struct lk_request {
    lk_operation operation;
    int32_t device;
    void *stream;
    /* Memory that is not used again before the stream has passed this call; NULL on failure. For a
     * `sampler` other than -1, it lives on as that one's mirror. */
    void *(*allocate)(void *owner, size_t size, int64_t sampler);
    void *owner;

    lk_column columns[LK_COLUMN_COUNT]; /* these override the call's settings and `draws` */
    const lk_draw *draws;
    bool seeded, mask_on_host;
    int64_t k, ignore_index;
    lk_mirror *const *mirrors; /* one for each of the call's samplers */
    int64_t draft_length;
    bool by_ratio;
    const lk_buffer *draft_logits;
    lk_results results;
} lk_request;

typedef struct lk_backend {
    int32_t device_type; /* DLPack's */
    /* LK_ROW_CHANGED stands for a failure of the device. */
    lk_status (*run)(lk_call *call, const lk_request *request);
    /* Waits for the device, and records in the sampler what was drawn there. */
    lk_status (*catch_up)(lk_sampler *sampler, lk_mirror *mirror, int32_t device,
                          char error[LK_ERROR_SIZE]);
    /* Results never depend on it, and tests show that. `team` thread blocks read each row, or as
     * many as suit the batch if it is 0. `split` launches as on GPUs without clusters. */
    void (*set_shape)(int32_t team, bool split);
} lk_backend;
