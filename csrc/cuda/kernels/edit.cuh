/* Accepting tokens into slots, and rewinding them. */
#pragma once

#include "row.cuh"

/* False if the slot cannot follow. */
DEVICE bool edit(lk_slot *own, int64_t value) {
    if (!job.width) {
        if (value < 0 || value > own->length - own->prompt_length) return false;
        own->length -= (int)value;
    } else if (value != -1) {
        if (value < 0 || value >= job.width || own->length == own->capacity) return false;
        if (double *mu = (double *)((char *)own + lk_mu_offset(own->capacity, own->length));
            own->has_mu)
            *mu = own->length > own->prompt_length ? mu[-1] : lk_first_mu(&own->config);
        *(int *)((char *)own + lk_token_offset(own->length++)) = (int)value;
    }
    return true;
}

/* The first thread that has a slot makes all its edits, in order. A slot that cannot follow one is
 * freed, so that it gives -1 and not the tokens of another history. */
__global__ void __launch_bounds__(LK_THREADS) edit_slots(const __grid_constant__ lk_job given) {
    take_job(given);
    const int64_t first = (int64_t)blockIdx.x * LK_THREADS + thread();
    if (first >= job.count) return;
    const int64_t id = column_integer(LK_COLUMN_slot, first);
    if (id < 0 || id >= job.slots.count) return;
    lk_slot *own = (lk_slot *)slot_at(id);
    for (int64_t other = 0; other < job.count; other++) {
        if (column_integer(LK_COLUMN_slot, other) != id) continue;
        if (other < first || !own->capacity) return;
        if (!edit(own, column_integer(LK_COLUMN_target, other))) own->capacity = 0;
    }
}
