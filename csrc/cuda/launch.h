/* The kernels and the runtime, as plain C sees them. Each returns why it failed, or NULL. */
#pragma once

#include "job.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lk_queue {
    int32_t device;
    void *stream;
} lk_queue;

typedef enum lk_cuda_kernel {
    LK_DECIDE,
    LK_WRITE_ROWS,
    LK_REFUSE_ROWS,
    LK_SETTLE_DRAFTS,
    LK_MERGE_BEAMS,
    LK_EDIT_SLOTS
} lk_cuda_kernel;

extern const int32_t lk_cuda_device_type;

typedef struct lk_cuda_limits {
    int32_t sm_count;
    int32_t max_cluster_size; /* 1 on a GPU without clusters */
    int32_t max_shared_size;  /* for a thread block of LK_DECIDE to lay out */
} lk_cuda_limits;

const char *lk_cuda_limits_of(int32_t device, lk_cuda_limits *limits);
const char *lk_cuda_launch(lk_queue queue, lk_cuda_kernel kernel, const lk_job *job,
                           int64_t blocks);
/* Whether LK_WRITE_ROWS needs no summaries. LK_REFUSE_ROWS must then follow it. */
bool lk_cuda_adjusts_at_once(const lk_job *job);
const char *lk_cuda_attend(lk_queue queue, const lk_attention *attention);
const char *lk_cuda_differentiate(lk_queue queue, const lk_gradient *gradient);
const char *lk_cuda_multiply_listed(lk_queue queue, const lk_listed *listed);
void lk_cuda_plan_slot(lk_slot *slot);
bool lk_cuda_is_capturing(lk_queue queue);
/* Whole words. They travel as kernel arguments, which never waits and can be captured. */
const char *lk_cuda_upload(lk_queue queue, void *to, const void *from, size_t size);
const char *lk_cuda_download(int32_t device, void *to, const void *from, size_t size);

#ifdef __cplusplus
}
#endif
