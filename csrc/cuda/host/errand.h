/* One request on its way to the device. After a failure, every step does nothing. */
#pragma once

#include "common/complain.h"
#include "cuda/launch.h"
#include "sampler/array.h"

typedef LK_ARRAY(char) lk_parcel;

typedef struct lk_errand {
    lk_call *call;
    const lk_request *request;
    const lk_launch_context *context;
    lk_queue queue;
    lk_parcel parcel;
    lk_status status;
} lk_errand;

/* Takes what a function of launch.h returned. */
static inline void lk_note(lk_errand *errand, const char *failure) {
    if (!failure) return;
    lk_complain(errand->call->error, "%s", failure);
    errand->status = LK_DEVICE_ERROR;
}

static inline void *lk_device_memory(lk_errand *errand, size_t size, int64_t sampler) {
    if (errand->status) return NULL;
    void *memory = errand->context->allocate(errand->context->owner, size, sampler);
    if (!memory) errand->status = LK_NO_MEMORY;
    return memory;
}

/* Appends bytes at a multiple of 8, and returns where. NULL only makes zeroed room. */
lk_offset lk_pack(lk_errand *errand, lk_parcel *parcel, const void *bytes, size_t size);

/* job.c: all of the request but scratch and shape. The parcel is on its way afterwards. */
void lk_describe_job(lk_errand *errand, lk_job *job, lk_source *sources);

/* mirror.c: brings a sampler's mirror up to date, with room for `more` tokens. */
void lk_update_mirror(lk_errand *errand, const lk_sampler *sampler, int64_t index, int64_t more);
/* The most tokens that its stages can move or ban at once. */
int64_t lk_most_adjusted(const lk_sampler *sampler, const lk_mirror *mirror, int64_t drafted);
lk_status lk_catch_up(lk_sampler *sampler, lk_mirror *mirror, int32_t device,
                      char error[LK_ERROR_SIZE]);
