/* No intrinsics: the compiler maps these onto whatever the baseline CPU has. */
#pragma once

#include "contract/rules.h"
#include "four_lanes.h"

LK_INLINE vf v_max(vf a, vf b) { return v_select(a > b, a, b); }
LK_INLINE vf v_min(vf a, vf b) { return v_select(a < b, a, b); }
LK_INLINE vd d_max(vd a, vd b) { return d_select(a > b, a, b); }
LK_INLINE vu u_max(vu a, vu b) { return (vu)v_select(a > b, (vf)a, (vf)b); }
LK_INLINE vh h_max(vh a, vh b) { return h_select(a > b, a, b); }
LK_INLINE vh h_min(vh a, vh b) { return h_select(a < b, a, b); }
LK_INLINE vuh uh_max(vuh a, vuh b) { return (vuh)h_select(a > b, (vh)a, (vh)b); }
LK_INLINE vd d_fma(vd a, vd b, vd c) { return a * b + c; }
LK_INLINE vf v_fma(vf a, vf b, vf c) { return a * b + c; }

LK_INLINE uint32_t v_at_least(vf a, vf b) {
    vq bits = (vq)((a >= b) & (vi){1, 2, 4, 8});
    uint64_t both = bits[0] | bits[1];
    return (uint32_t)(both | both >> 32);
}

LK_INLINE vf v_keep(vf v, uint32_t bits) {
    return v_select((bits & (vu){1, 2, 4, 8}) != 0, v, v_splat(-INFINITY));
}

LK_INLINE vf v_fold(vf a, vf b, int level) {
    (void)level;
    return v_max((vf){a[0], a[2], b[0], b[2]}, (vf){a[1], a[3], b[1], b[3]});
}

typedef vi v_nans;
#define NO_NANS {0}
LK_INLINE v_nans v_note_nan(v_nans seen, vf a, vf b) { return seen | (a != a) | (b != b); }
LK_INLINE bool v_saw_nan(v_nans seen) { return seen[0] | seen[1] | seen[2] | seen[3]; }

LK_INLINE vf v_load_f16(const void *from) {
    vf v = {0};
    for (int i = 0; i < LANES; i++) v[i] = (float)lk_widen(LK_FLOAT16, (const char *)from + 2 * i);
    return v;
}

LK_INLINE vf v_load_bf16(const void *from) {
    uint16_t __attribute__((vector_size(2 * LANES))) bits;
    memcpy(&bits, from, sizeof bits);
    return (vf)(__builtin_convertvector(bits, vu) << 16);
}

LK_INLINE vd v_widen(vf v, int half) { return (vd){v[2 * half], v[2 * half + 1]}; }
LK_INLINE vf v_narrow(vd low, vd high) {
    return (vf){(float)low[0], (float)low[1], (float)high[0], (float)high[1]};
}

LK_INLINE vq q_multiply(vq a, uint32_t b) {
    return (vq){(uint64_t)(uint32_t)a[0] * b, (uint64_t)(uint32_t)a[1] * b};
}

LK_INLINE uint64_t nonzero_bytes(const uint8_t *bytes) {
    uint64_t bits = 0;
    for (int i = 0; i < 64; i++) bits |= (uint64_t)(bytes[i] != 0) << i;
    return bits;
}
