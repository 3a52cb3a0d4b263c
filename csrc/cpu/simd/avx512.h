#pragma once

#include <immintrin.h>

#define LANES 16
#include "types.h"

LK_INLINE vf v_max(vf a, vf b) { return _mm512_max_ps(a, b); }
LK_INLINE vf v_min(vf a, vf b) { return _mm512_min_ps(a, b); }
LK_INLINE vd d_max(vd a, vd b) { return _mm512_max_pd(a, b); }
LK_INLINE vu u_max(vu a, vu b) { return (vu)_mm512_max_epu32((__m512i)a, (__m512i)b); }
LK_INLINE vh h_max(vh a, vh b) { return (vh)_mm512_max_epi16((__m512i)a, (__m512i)b); }
LK_INLINE vh h_min(vh a, vh b) { return (vh)_mm512_min_epi16((__m512i)a, (__m512i)b); }
LK_INLINE vuh uh_max(vuh a, vuh b) { return (vuh)_mm512_max_epu16((__m512i)a, (__m512i)b); }
#define v_pin(v) __asm__("" : "+v"(v))
LK_INLINE vd d_add_aside(vd a, vd b) {
    vd one = d_splat(1);
    v_pin(one);
    return _mm512_fmadd_pd(a, one, b);
}
LK_INLINE vf v_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
LK_INLINE vd d_fma(vd a, vd b, vd c) { return _mm512_fmadd_pd(a, b, c); }
LK_INLINE uint32_t v_at_least(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }

LK_INLINE vf v_keep(vf v, uint32_t bits) {
    return _mm512_mask_mov_ps(v_splat(-INFINITY), (__mmask16)bits, v);
}

LK_INLINE vf v_fold(vf a, vf b, int level) {
    if (level < 2) return v_max(_mm512_shuffle_ps(a, b, 0x88), _mm512_shuffle_ps(a, b, 0xdd));
    return v_max(_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xdd));
}

LK_INLINE vf v_compress(vf v, uint32_t bits) {
    return _mm512_mask_compress_ps(v, (__mmask16)bits, v);
}

typedef __mmask16 v_nans;
#define NO_NANS 0xffff
LK_INLINE v_nans v_note_nan(v_nans clean, vf a, vf b) {
    return _mm512_mask_cmp_ps_mask(clean, a, b, _CMP_ORD_Q);
}
LK_INLINE bool v_saw_nan(v_nans clean) { return clean != NO_NANS; }

LK_INLINE vf v_load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
LK_INLINE vf v_load_bf16(const void *from) {
    return (vf)((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

LK_INLINE vd d_load_f32(const void *from) { return _mm512_cvtps_pd(_mm256_loadu_ps(from)); }
LK_INLINE vd v_widen(vf v, int half) {
    return _mm512_cvtps_pd(half ? _mm512_extractf32x8_ps(v, 1) : _mm512_castps512_ps256(v));
}
LK_INLINE vf v_narrow(vd low, vd high) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(low)), _mm512_cvtpd_ps(high),
                              1);
}

LK_INLINE vq q_load_ids(const void *ids) {
    return (vq)_mm512_cvtepu32_epi64(_mm256_loadu_si256(ids));
}
LK_INLINE vq q_multiply(vq a, uint32_t b) {
    return (vq)_mm512_mul_epu32((__m512i)a, _mm512_set1_epi64(b));
}
LK_INLINE vq q_zip(vq a, vq b, int half) {
    vq lanes = (vq){0, 8, 1, 9, 2, 10, 3, 11} + (uint64_t)(4 * half);
    return (vq)_mm512_permutex2var_epi64((__m512i)a, (__m512i)lanes, (__m512i)b);
}

LK_INLINE uint64_t nonzero_bytes(const uint8_t *bytes) {
    __m512i v = _mm512_loadu_si512(bytes);
    return _mm512_test_epi8_mask(v, v);
}
