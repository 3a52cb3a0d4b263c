/* The worst error of each vector approximation, as a share of the bound stated beside it. */
#include <stdio.h>

#include "cpu/vector/approximate.h"

#define U 0x1p-24

static double worst_share;

static void report(const char *name, double error, double bound) {
    printf("%s: %.3g, %.0f%% of its bound\n", name, error, 100 * error / bound);
    if (!(error / bound <= worst_share)) worst_share = error / bound;
}

static void track(double *worst, double found, double wanted) {
    double error = fabs(found / wanted - 1);
    if (!(error <= *worst)) *worst = error;
}

double sweep(uint32_t stride) {
    near_cap near = near_cap_of(30);
    double quick_error = 0, rough_error = 0, near_error = 0, power_error = 0, less_one_error = 0,
           cap_error = 0, log_error = 0, exact_error = 0, fused_error = 0, wide_cap_error = 0;
    for (uint32_t bits = 0x0d000000; lk_float_from_bits(bits) <= 700; bits += stride) {
        float x = lk_float_from_bits(bits);
        if (-x >= LEAST_EXPONENT) {
            power p = split_power(v_splat(-x));
            track(&power_error, power_value(p)[0], exp2(-(double)x));
            track(&quick_error, quick_power(v_splat(-x))[0], exp2(-(double)x));
            factors rough = rough_factors(v_splat(-x), 1);
            track(&rough_error, (double)(rough.scale * rough.fraction)[0] / ROUGH_UNIT,
                  exp2(-(double)x));
            track(&less_one_error, power_less_one(p)[0], expm1(-x * LK_LN2));
        }
        track(&cap_error, softcap(v_splat(-x), 30, (float)(-2 * LK_LOG2E / 30))[0],
              30 * tanh(-x / 30.));
        if (x * x <= near.limit)
            track(&near_error, near_softcap(v_splat(x), &near)[0], 30 * tanh(x / 30.));
        if (x <= 1) track(&log_error, log_one_plus(v_splat(x))[0], log1p(x));
        track(&exact_error, exact_power(d_splat(-x * 1.45))[0], exp2(-x * 1.45));
        wide_power e = split_exp(d_splat(-x * 1.01), 11);
        track(&fused_error, d_fma(e.scale, e.rest, e.scale)[0], exp(-x * 1.01));
        track(&wide_cap_error, wide_softcap(d_splat(x * 1.01), 30, -2. / 30)[0],
              30 * tanh(x * 1.01 / 30));
    }
    report("2^t", power_error, 3 * U);
    report("2^t - 1", less_one_error, 4 * U);
    report("quick 2^t", quick_error, 6 * U);
    report("rough 2^t", rough_error, 52 * U);
    report("near softcap", near_error, 8 * U);
    report("softcap", cap_error, 8 * U);
    report("ln(1 + e)", log_error, 5 * U);
    report("float64 2^t", exact_error, 1.2e-14);
    report("fused float64 exp", fused_error, 1e-14);
    report("float64 softcap", wide_cap_error, 1e-15);
    return worst_share;
}
