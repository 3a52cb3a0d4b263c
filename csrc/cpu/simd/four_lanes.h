/* What NEON and the generic build share. */
#pragma once

#define LANES 4
#include "types.h"

#define v_pin(v) (void)(v)

LK_INLINE vd d_add_aside(vd a, vd b) { return a + b; }

LK_INLINE vf v_compress(vf v, uint32_t bits) {
    int32_t kept[LANES] = {0};
    UNROLL for (uint32_t lane = 0, count = 0; lane < LANES; count += bits >> lane++ & 1)
        kept[count] = ((vi)v)[lane];
    return v_load(kept);
}

LK_INLINE vd d_load_f32(const void *from) {
    float __attribute__((vector_size(8))) pair;
    memcpy(&pair, from, sizeof pair);
    return __builtin_convertvector(pair, vd);
}

LK_INLINE vq q_load_ids(const int32_t *ids) { return (vq){(uint32_t)ids[0], (uint32_t)ids[1]}; }
LK_INLINE vq q_zip(vq a, vq b, int half) { return (vq){a[half], b[half]}; }
