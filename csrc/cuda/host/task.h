/* One request on its way to the device. After a failure, every step does nothing. */
#pragma once

#include "common/errors.h"
#include "cuda/launch.h"
#include "sampler/array.h"

typedef LK_ARRAY(char) lk_staging_buffer;

typedef struct lk_task {
    lk_call *call;
    const lk_request *request;
    const lk_launch_context *context;
    lk_queue queue;
    lk_staging_buffer staging;
    lk_status status;
} lk_task;

/* Takes what a function of launch.h returned. */
static inline void lk_check_cuda(lk_task *task, const char *failure) {
    if (!failure) return;
    lk_set_error(task->call->error, "%s", failure);
    task->status = LK_DEVICE_ERROR;
}

static inline void *lk_device_memory(lk_task *task, size_t size, int64_t sampler) {
    if (task->status) return NULL;
    void *memory = task->context->allocate(task->context->owner, size, sampler);
    if (!memory) task->status = LK_NO_MEMORY;
    return memory;
}

/* Appends bytes at a multiple of 8, and returns where. NULL only makes zeroed room. */
lk_offset lk_pack(lk_task *task, lk_staging_buffer *staging, const void *bytes, size_t size);

/* job.c: all of the request but scratch and shape. It also uploads the staging buffer. */
void lk_describe_job(lk_task *task, lk_job *job, lk_source *sources);

/* device_state.c: brings a sampler's device state up to date, with room for `more` tokens. */
void lk_update_device_state(lk_task *task, const lk_sampler *sampler, int64_t index, int64_t more);
/* The most tokens that its stages can move or ban at once. */
int64_t lk_most_adjusted(const lk_sampler *sampler, const lk_device_state *state, int64_t drafted);
lk_status lk_fetch_tokens(lk_sampler *sampler, lk_device_state *state, int32_t device,
                          char error[LK_ERROR_SIZE]);
