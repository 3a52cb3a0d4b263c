/* Vectors of LANES 32-bit lanes (v_ functions), WIDE_LANES of 64 bits (d_ and q_), or 16-bit ones
 * (h_). */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "contract/inline.h"

#define WIDE_LANES (LANES / 2)
#define ROLLED _Pragma("GCC unroll 1")
#define UNROLL _Pragma("GCC unroll 32")

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int16_t vh __attribute__((vector_size(4 * LANES)));
typedef uint16_t vuh __attribute__((vector_size(4 * LANES)));
typedef double vd __attribute__((vector_size(4 * LANES)));
typedef uint64_t vq __attribute__((vector_size(4 * LANES)));

/* Subtracting 0 changes nothing, not even -0.0, so these compile to broadcasts. */
LK_INLINE vf v_splat(float value) { return value - (vf){0}; }
LK_INLINE vd d_splat(double value) { return value - (vd){0}; }

LK_INLINE vf v_load(const void *from) {
    vf v;
    memcpy(&v, from, sizeof v);
    return v;
}

LK_INLINE void v_store(void *to, vf v) { memcpy(to, &v, sizeof v); }
LK_INLINE vd d_load(const void *from) { return (vd)v_load(from); }
LK_INLINE void d_store(void *to, vd v) { v_store(to, (vf)v); }

LK_INLINE vf v_select(vi where, vf a, vf b) { return (vf)((where & (vi)a) | (~where & (vi)b)); }
LK_INLINE vh h_select(vh where, vh a, vh b) { return (where & a) | (~where & b); }
#define d_select(where, a, b) ((vd)(((vq)(where) & (vq)(a)) | (~(vq)(where) & (vq)(b))))
LK_INLINE vd d_abs(vd v) { return (vd)((vq)v & (uint64_t)INT64_MAX); }
LK_INLINE vf v_abs(vf v) { return (vf)((vu)v & 0x7fffffffu); }
