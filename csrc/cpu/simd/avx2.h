#pragma once

#include <immintrin.h>

#define LANES 8
#include "types.h"

LK_INLINE vf v_max(vf a, vf b) { return _mm256_max_ps(a, b); }
LK_INLINE vf v_min(vf a, vf b) { return _mm256_min_ps(a, b); }
LK_INLINE vd d_max(vd a, vd b) { return _mm256_max_pd(a, b); }
LK_INLINE vu u_max(vu a, vu b) { return (vu)_mm256_max_epu32((__m256i)a, (__m256i)b); }
LK_INLINE vh h_max(vh a, vh b) { return (vh)_mm256_max_epi16((__m256i)a, (__m256i)b); }
LK_INLINE vh h_min(vh a, vh b) { return (vh)_mm256_min_epi16((__m256i)a, (__m256i)b); }
LK_INLINE vuh uh_max(vuh a, vuh b) { return (vuh)_mm256_max_epu16((__m256i)a, (__m256i)b); }
#define v_pin(v) __asm__("" : "+x"(v))
LK_INLINE vd d_add_aside(vd a, vd b) {
    vd one = d_splat(1);
    v_pin(one);
    return _mm256_fmadd_pd(a, one, b);
}
LK_INLINE vf v_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
LK_INLINE vd d_fma(vd a, vd b, vd c) { return _mm256_fmadd_pd(a, b, c); }
LK_INLINE uint32_t v_at_least(vf a, vf b) { return (uint32_t)_mm256_movemask_ps((vf)(a >= b)); }

LK_INLINE vf v_keep(vf v, uint32_t bits) {
    vu signs = (bits + (vu){0}) << (vu){31, 30, 29, 28, 27, 26, 25, 24};
    return _mm256_blendv_ps(v_splat(-INFINITY), v, (vf)signs);
}

LK_INLINE vf v_fold(vf a, vf b, int level) {
    if (level < 2) return v_max(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd));
    return v_max(_mm256_permute2f128_ps(a, b, 0x20), _mm256_permute2f128_ps(a, b, 0x31));
}

/* A table, not pext, which is slow on Zen 1 and 2: nibble n of entry `bits` is the n-th set bit. */
#define LANES_1(rest, lane) (rest), (rest) << 4 | (lane)
#define LANES_2(rest) LANES_1(rest, 0u), LANES_1((rest) << 4 | 1u, 0u)
#define LANES_3(rest) LANES_2(rest), LANES_2((rest) << 4 | 2u)
#define LANES_4(rest) LANES_3(rest), LANES_3((rest) << 4 | 3u)
#define LANES_5(rest) LANES_4(rest), LANES_4((rest) << 4 | 4u)
#define LANES_6(rest) LANES_5(rest), LANES_5((rest) << 4 | 5u)
#define LANES_7(rest) LANES_6(rest), LANES_6((rest) << 4 | 6u)
static const uint32_t set_lanes[256] = {LANES_7(0u), LANES_7(7u)};

LK_INLINE vf v_compress(vf v, uint32_t bits) {
    vu lanes = (set_lanes[bits] + (vu){0}) >> (vu){0, 4, 8, 12, 16, 20, 24, 28};
    return _mm256_permutevar8x32_ps(v, (__m256i)lanes);
}

typedef vi v_nans;
#define NO_NANS {0}
LK_INLINE v_nans v_note_nan(v_nans seen, vf a, vf b) {
    return seen | (vi)_mm256_cmp_ps(a, b, _CMP_UNORD_Q);
}
LK_INLINE bool v_saw_nan(v_nans seen) { return _mm256_movemask_ps((vf)seen); }

LK_INLINE vf v_load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
LK_INLINE vf v_load_bf16(const void *from) {
    return (vf)((vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}

LK_INLINE vd d_load_f32(const void *from) { return _mm256_cvtps_pd(_mm_loadu_ps(from)); }
LK_INLINE vd v_widen(vf v, int half) {
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(v, 1) : _mm256_castps256_ps128(v));
}
LK_INLINE vf v_narrow(vd low, vd high) {
    return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}

LK_INLINE vq q_load_ids(const void *ids) { return (vq)_mm256_cvtepu32_epi64(_mm_loadu_si128(ids)); }
LK_INLINE vq q_multiply(vq a, uint32_t b) {
    return (vq)_mm256_mul_epu32((__m256i)a, _mm256_set1_epi64x(b));
}
LK_INLINE vq q_zip(vq a, vq b, int half) {
    __m256i even = _mm256_unpacklo_epi64((__m256i)a, (__m256i)b);
    __m256i odd = _mm256_unpackhi_epi64((__m256i)a, (__m256i)b);
    return (vq)(half ? _mm256_permute2x128_si256(even, odd, 0x31)
                     : _mm256_permute2x128_si256(even, odd, 0x20));
}

LK_INLINE uint64_t nonzero_bytes(const uint8_t *bytes) {
    uint64_t zeros = 0;
    for (int half = 0; half < 2; half++) {
        __m256i zero = _mm256_cmpeq_epi8((__m256i)v_load(bytes + 32 * half), (__m256i){0});
        zeros |= (uint64_t)(uint32_t)_mm256_movemask_epi8(zero) << 32 * half;
    }
    return ~zeros;
}
