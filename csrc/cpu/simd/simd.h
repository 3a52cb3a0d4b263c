/* Vector types for the instruction set being compiled, and what GCC's operators lack.
 *
 * Each ISA header defines LANES, includes types.h, and then gives:
 *   v_max, v_min, d_max    NaN if b is; either of them if only a is
 *   u_max, uh_max      unsigned
 *   h_max, h_min       signed
 *   v_pin              keeps a loaded vector in its register, where GCC would load it again
 *   d_add_aside        a + b, on the multipliers where the adders are busy converting
 *   v_fma, d_fma       a * b + c, fused or not
 *   v_at_least         a bit per lane with a >= b
 *   v_keep             -inf in the lanes whose bit is clear
 *   v_fold             step `level` of reducing LANES vectors to one vector of their maxima
 *   v_compress         moves the lanes whose bit is set to the front
 *   v_nans, NO_NANS, v_note_nan, v_saw_nan      a running record of NaNs
 *   v_load_f16, v_load_bf16, d_load_f32, v_widen, v_narrow, q_load_ids
 *   q_multiply         the 64-bit products of the low halves
 *   q_zip              the lanes of a and b in turn: the first or the second half of them
 *   nonzero_bytes      a bit for each of 64 bytes */
#pragma once

#if defined(LK_ISA_avx512)
#include "avx512.h"
#elif defined(LK_ISA_avx2)
#include "avx2.h"
#elif defined(LK_ISA_neon)
#include "neon.h"
#else
#include "generic.h"
#endif

LK_INLINE float v_greatest(vf v) {
    for (int level = 0; 1 << level < LANES; level++) v = v_fold(v, v, level);
    return v[0];
}

LK_INLINE double d_sum(vd v) {
    double sum = 0;
    for (int lane = 0; lane < WIDE_LANES; lane++) sum += v[lane];
    return sum;
}
