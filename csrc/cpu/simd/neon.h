#pragma once

#include <arm_neon.h>

#include "four_lanes.h"

LK_INLINE vf v_max(vf a, vf b) { return vmaxq_f32(a, b); }
LK_INLINE vf v_min(vf a, vf b) { return vminq_f32(a, b); }
LK_INLINE vd d_max(vd a, vd b) { return vmaxq_f64(a, b); }
LK_INLINE vu u_max(vu a, vu b) { return vmaxq_u32(a, b); }
LK_INLINE vh h_max(vh a, vh b) { return vmaxq_s16(a, b); }
LK_INLINE vh h_min(vh a, vh b) { return vminq_s16(a, b); }
LK_INLINE vuh uh_max(vuh a, vuh b) { return vmaxq_u16(a, b); }
LK_INLINE vd d_fma(vd a, vd b, vd c) { return vfmaq_f64(c, a, b); }
LK_INLINE vf v_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
LK_INLINE uint32_t v_at_least(vf a, vf b) { return vaddvq_u32((vu)(a >= b) & (vu){1, 2, 4, 8}); }

LK_INLINE vf v_keep(vf v, uint32_t bits) {
    return vbslq_f32(vtstq_u32(vdupq_n_u32(bits), (vu){1, 2, 4, 8}), v, v_splat(-INFINITY));
}

LK_INLINE vf v_fold(vf a, vf b, int level) {
    (void)level;
    return vpmaxq_f32(a, b);
}

/* NEON's maximum passes NaN on. */
typedef vf v_nans;
#define NO_NANS {0}
LK_INLINE v_nans v_note_nan(v_nans seen, vf a, vf b) { return v_max(seen, v_max(a, b)); }
LK_INLINE bool v_saw_nan(v_nans seen) { return isnan(vmaxvq_f32(seen)); }

LK_INLINE vf v_load_f16(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}
LK_INLINE vf v_load_bf16(const void *from) {
    return (vf)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16);
}

LK_INLINE vd v_widen(vf v, int half) {
    return half ? vcvt_high_f64_f32(v) : vcvt_f64_f32(vget_low_f32(v));
}
LK_INLINE vf v_narrow(vd low, vd high) { return vcvt_high_f32_f64(vcvt_f32_f64(low), high); }

LK_INLINE vq q_multiply(vq a, uint32_t b) { return (vq)vmull_n_u32(vmovn_u64((uint64x2_t)a), b); }

LK_INLINE uint64_t nonzero_bytes(const uint8_t *bytes) {
    const uint8x16_t places = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    uint8x16_t bits[4];
    for (int i = 0; i < 4; i++) {
        uint8x16_t v = vld1q_u8(bytes + 16 * i);
        bits[i] = vtstq_u8(v, v) & places;
    }
    uint8x16_t sums = vpaddq_u8(vpaddq_u8(bits[0], bits[1]), vpaddq_u8(bits[2], bits[3]));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}
