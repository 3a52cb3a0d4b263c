/* The kernels and the runtime, as plain C sees them. Each returns why it failed, or NULL. */
#pragma once

#include "job.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The most shared memory that a row's table takes. Two thread blocks then share an SM. */
#define LK_SHARED_TABLE (10 * LK_THREADS * LK_SLOT_SIZE)

typedef struct lk_queue {
    int32_t device;
    void *stream;
} lk_queue;

typedef enum lk_cuda_kernel {
    LK_DECIDE,
    LK_WRITE_ROWS,
    LK_ADJUST_ROWS,
    LK_SETTLE_DRAFTS,
    LK_MERGE_BEAMS
} lk_cuda_kernel;

extern const int32_t lk_cuda_device_type;

/* `max_cluster_size` is 1 on a GPU without clusters. */
const char *lk_cuda_properties(int32_t device, int32_t *sm_count, int32_t *max_cluster_size);
const char *lk_cuda_launch(lk_queue queue, lk_cuda_kernel kernel, const lk_job *job,
                           int64_t blocks);
/* Whether LK_ADJUST_ROWS alone does the job. */
bool lk_cuda_adjusts_at_once(const lk_job *job);
bool lk_cuda_is_capturing(lk_queue queue);
/* Whole words. They travel as kernel arguments, which never waits and can be captured. */
const char *lk_cuda_upload(lk_queue queue, void *to, const void *from, size_t size);
const char *lk_cuda_copy(lk_queue queue, void *to, const void *from, size_t size);
const char *lk_cuda_download(int32_t device, void *to, const void *from, size_t size);

#ifdef __cplusplus
}
#endif
