/* What NEON and the generic build share. */
#pragma once

#define LANES 4
#include "types.h"

LK_INLINE size_t v_compress(vf v, uint32_t bits, int32_t first_id, float *values, int32_t *ids) {
    size_t count = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        values[count] = v[lane];
        ids[count] = first_id + lane;
        count += bits >> lane & 1;
    }
    return count;
}

LK_INLINE vq q_load_ids(const int32_t *ids) { return (vq){(uint32_t)ids[0], (uint32_t)ids[1]}; }
LK_INLINE vq q_zip(vq a, vq b, int half) { return (vq){a[half], b[half]}; }
