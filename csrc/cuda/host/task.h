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

static inline lk_task lk_task_of(lk_call *call, const lk_request *request) {
    const lk_launch_context *context = call->launch;
    return (lk_task){call, request, context, {context->device, context->stream}, {0}, LK_OK};
}

static inline lk_status lk_finish_task(lk_task *task) {
    free(task->staging.items);
    return task->status;
}

static inline void *lk_device_memory(lk_task *task, size_t size) {
    if (task->status) return NULL;
    void *memory = task->context->allocate(task->context->owner, size);
    if (!memory) task->status = LK_NO_MEMORY;
    return memory;
}

static inline void lk_launch(lk_task *task, lk_cuda_kernel kernel, const lk_job *job,
                             int64_t blocks) {
    if (!task->status) lk_check_cuda(task, lk_cuda_launch(task->queue, kernel, job, blocks));
}

static inline int64_t lk_covering(int64_t count, int64_t size) { return (count + size - 1) / size; }

/* Appends bytes at a multiple of 8, and returns where. NULL only makes zeroed room. */
lk_offset lk_pack(lk_task *task, lk_staging_buffer *staging, const void *bytes, size_t size);

/* job.c: all of the request but scratch and shape. It also uploads the staging buffer. */
void lk_describe_job(lk_task *task, lk_job *job, lk_source *sources);
/* The job of lk_edit_slots. */
void lk_describe_edits(lk_task *task, lk_job *job, const int64_t *values);

/* scratch.c: finds room for the table of each row, and for its marks and sparse tokens. */
void lk_place_scratch(lk_task *task, lk_job *job, bool split);

/* slots.c, as lk_backend describes them. */
void lk_size_slots(lk_slots *slots, const lk_sampler *sampler, int64_t width);
lk_status lk_write_slot(lk_call *call, int64_t slot, const lk_sampler *sampler, int64_t from);
lk_status lk_read_slot(lk_call *call, int64_t slot, lk_sampler *sampler, int64_t from);
lk_status lk_edit_slots(lk_call *call, int64_t count, const int64_t *values, int64_t width);
bool lk_needs_marks(const lk_sampler *sampler);
