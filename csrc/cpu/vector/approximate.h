/* Vector exp, tanh and log. The float32 polynomials interpolate at Chebyshev nodes; u is 2^-24.
 * tests/c/sweep.c sweeps each bound. */
#pragma once

#include "cpu/simd/simd.h"
#include "vector.h"

/* Powers of two stop here, far from the subnormals that some CPUs are slow on. */
#define LEAST_EXPONENT (-100.0f)

typedef struct power {
    vf scale; /* 2^round(t) */
    vf rest;  /* 2^(t - round(t)) - 1 */
} power;

/* For t in [LEAST_EXPONENT, 0]. */
LK_INLINE power split_power(vf t) {
    const float round_and_bias = 0x1.8p23f + 127;
    vf rounded = t + round_and_bias, f = t - (rounded - round_and_bias);
    vf p = v_fma(v_splat(0x1.44138ap-13f), f, v_splat(0x1.5f0890p-10f));
    p = v_fma(p, f, v_splat(0x1.3b2a54p-7f));
    p = v_fma(p, f, v_splat(0x1.c6af6cp-5f));
    p = v_fma(p, f, v_splat(0x1.ebfbe0p-3f));
    p = v_fma(p, f, v_splat(0x1.62e430p-1f));
    return (power){(vf)((vu)rounded << 23), p * f};
}

LK_INLINE vf clamp_exponent(vf t) { return v_max(t, v_splat(LEAST_EXPONENT)); }

/* A weight as two factors, whose product can be fused into a sum. */
typedef struct factors {
    vf scale, fraction;
} factors;

/* 2^(t * slope) as 2^round() and the exponent's rest, for a product in [LEAST_EXPONENT, 0]. */
LK_INLINE factors split_exponent(vf t, float slope) {
    const vf round_and_bias = v_splat(0x1.8p23f + 127);
    const vf rounded = v_fma(t, v_splat(slope), round_and_bias);
    return (factors){(vf)((vu)rounded << 23), v_fma(t, v_splat(slope), round_and_bias - rounded)};
}

/* 2^(t * slope) within 6u, relative, and exactly 1 at 0. */
LK_INLINE factors quick_factors(vf t, float slope) {
    const factors split = split_exponent(t, slope);
    const vf f = split.fraction;
    vf p = v_fma(v_splat(0x1.5ec866p-10f), f, v_splat(0x1.3cbf60p-7f));
    p = v_fma(p, f, v_splat(0x1.c6afeep-5f));
    p = v_fma(p, f, v_splat(0x1.ebfa4cp-3f));
    p = v_fma(p, f, v_splat(0x1.62e430p-1f));
    return (factors){split.scale, v_fma(p, f, v_splat(1))};
}

LK_INLINE vf quick_power(vf t) {
    const factors found = quick_factors(t, 1);
    return found.scale * found.fraction;
}

/* The same times ROUGH_UNIT, which spares a multiplication: within 52u, and exact at 0. */
#define ROUGH_UNIT 0x1.a16986p+6f

LK_INLINE factors rough_factors(vf t, float slope) {
    const factors split = split_exponent(t, slope);
    const vf f = split.fraction;
    vf p = v_fma(f + 0x1.75605cp+2f, f, v_splat(0x1.911e3cp+4f));
    p = v_fma(p, f, v_splat(0x1.21518ap+6f));
    return (factors){split.scale, v_fma(p, f, v_splat(ROUGH_UNIT))};
}

/* 2^t within 3u, relative, and exactly 1 at 0. */
LK_INLINE vf power_value(power p) { return v_fma(p.scale, p.rest, p.scale); }
/* 2^t - 1 within 4u, relative. */
LK_INLINE vf power_less_one(power p) { return v_fma(p.scale, p.rest, p.scale - 1); }

/* A key's log2 weight against the top key's; -inf for a ban.
 *
 * With softcap, tanh a - tanh b = (1 - tanh b) (e - 1) / (exp(-2b) + e), where e = exp(2(a - b)).
 * No term cancels, so the error is relative to the gap, however large the cap. */
LK_INLINE vf gap(const lk_curve *curve, bool capped, vf keys) {
    vf t = (keys - curve->top) * curve->slope;
    if (!capped) return t;
    power e = split_power(clamp_exponent(t));
    t = power_less_one(e) / v_fma(power_value(e), v_splat(curve->linear), v_splat(curve->constant));
    return v_select(keys >= curve->least_key, t, v_splat(-INFINITY));
}

LK_INLINE vf softcap_exponential(vf x, float slope) {
    return power_less_one(split_power(clamp_exponent(v_abs(x) * slope)));
}

LK_INLINE vf softcap_from(vf x, vf less_one, float cap) {
    return (vf)((vu)v_abs(less_one / (less_one + 2) * cap) | ((vu)x & 0x80000000u));
}

/* cap * tanh(x / cap) within 8u, relative. `slope` is -2 log2(e) / cap. */
LK_INLINE vf softcap(vf x, float cap, float slope) {
    return softcap_from(x, softcap_exponential(x, slope), cap);
}

/* The same for |x| <= NEAR_CAPS * cap, in half the time: x (c + R / Q), with R and Q minimax
 * polynomials in x^2. Every term is positive, so the roundings add up to under 8u too. */
#define NEAR_CAPS 4.5

typedef struct near_cap {
    float r[3], q[3], limit;
} near_cap;

LK_INLINE near_cap near_cap_of(double cap) {
    double c2 = cap * cap, c4 = c2 * c2, c6 = c4 * c2;
    return (near_cap){{(float)(5520.268893455586 * c6), (float)(635.7947490921664 * c4),
                       (float)(10.592665992045507 * c2)},
                      {(float)(5699.45109084726 * c6), (float)(2617.914110051285 * c4),
                       (float)(127.30837284932663 * c2)},
                      (float)(NEAR_CAPS * NEAR_CAPS * c2)};
}

LK_INLINE vf near_softcap(vf x, const near_cap *cap) {
    vf s = x * x;
    vf r = v_fma(v_fma(s, v_splat(cap->r[2]), v_splat(cap->r[1])), s, v_splat(cap->r[0]));
    vf q = v_fma(v_fma(s + cap->q[2], s, v_splat(cap->q[1])), s, v_splat(cap->q[0]));
    return x * (r / q + 0.03143850074955853f);
}

/* ln(1 + e) for e in [0, 1], within 5u, relative. */
LK_INLINE vf log_one_plus(vf e) {
    static const float terms[] = {-0x1.dc5978p-6f, 0x1.3d8182p-4f, -0x1.1692f4p-3f, 0x1.86b1ccp-3f,
                                  -0x1.fca104p-3f, 0x1.552d74p-2f, -0x1.fffe8cp-2f, 0x1.fffffep-1f};
    vf p = v_splat(0x1.4ff1b8p-8f);
    UNROLL for (int i = 0; i < 8; i++) p = v_fma(p, e, v_splat(terms[i]));
    return p * e;
}

/* (y - best) / temperature, without dividing. `lift` keeps the reciprocal finite. */
typedef struct scaling {
    double best, lift, factor;
} scaling;

LK_INLINE scaling scaling_of(double best, double temperature) {
    double lift = temperature < 1e-290 ? 0x1p100 : 1;
    return (scaling){best, lift, 1 / (temperature * lift)};
}

LK_INLINE vd scaled_gap(scaling by, vd y) { return (y - by.best) * by.lift * by.factor; }

#define LEAST_LOG_WEIGHT (-708.0)

/* 2^t for t in [-1022, 0], within 1.2e-14, relative, and exactly 1 at 0: a minimax quotient, which
 * takes half the operations of a polynomial. With no FMA, every instruction set gives the same
 * bits. */
LK_INLINE vd exact_power(vd t) {
    const double round_and_bias = 0x1.8p52 + 1023;
    const vd rounded = t + round_and_bias, f = t - (rounded - round_and_bias), s = f * f;
    const vd odd = f * (0x1.3ba13a3d0eb9dp+11 + s * 0x1.ce02297d7758bp+4);
    const vd even = 0x1.c75b87bb6c64ep+12 + s * (0x1.770562516d26fp+8 + s);
    return (even + odd) / (even - odd) * (vd)((vq)rounded << 52);
}

typedef struct wide_power {
    vd scale, rest; /* e^z = scale * (1 + rest) */
} wide_power;

/* For the same z: within 1e-14 at degree 11, and 4e-16 at 13. It is quicker, but its last bit
 * depends on the instruction set, so it is for reported values, never for tokens. */
LK_INLINE wide_power split_exp(vd z, int degree) {
    static const double terms[] = {1 / 2.,       1 / 6.,        1 / 24.,        1 / 120.,
                                   1 / 720.,     1 / 5040.,     1 / 40320.,     1 / 362880.,
                                   1 / 3628800., 1 / 39916800., 1 / 479001600., 1 / 6227020800.};
    const double round_and_bias = 0x1.8p52 + 1023;
    vd rounded = d_fma(z, d_splat(LK_LOG2E), d_splat(round_and_bias)), n = rounded - round_and_bias;
    vd r = d_fma(n, d_splat(-0x1.a39ef35793c76p-33), d_fma(n, d_splat(-0x1.62e42feep-1), z));
    vd r2 = r * r, even = d_splat(terms[degree - 3]), odd = d_splat(terms[degree - 2]);
    UNROLL for (int i = degree - 5; i >= 0; i -= 2) {
        even = d_fma(even, r2, d_splat(terms[i]));
        odd = d_fma(odd, r2, d_splat(terms[i + 1]));
    }
    return (wide_power){(vd)((vq)rounded << 52), d_fma(d_fma(odd, r, even), r2, r)};
}

/* cap * tanh(x / cap) within 1e-15, relative. `slope` is -2 / cap. Infinities and NaN pass. */
LK_INLINE vd wide_softcap(vd x, double cap, double slope) {
    vd magnitude = d_abs(x);
    wide_power e = split_exp(d_max(magnitude * slope, d_splat(LEAST_LOG_WEIGHT)), 13);
    vd less_one = d_fma(e.scale, e.rest, e.scale - 1),
       capped = d_abs(less_one / (less_one + 2) * cap);
    return d_select(magnitude <= DBL_MAX, (vq)capped | ((vq)x ^ (vq)magnitude), x);
}
