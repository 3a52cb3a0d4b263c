/* Sums of weights. */
#pragma once

#include "scan.cuh"

/* Bounds the relative error of a float32 sum, with room to spare. */
constexpr double MASS_ERROR = 2e-5;

NOINLINE double weight_of(double y, double temperature) {
    return exp(lk_log_weight(y, row.best, temperature));
}

/* (y - best) / temperature without dividing, also where the reciprocal would overflow. */
struct LogWeight {
    double best, lift, factor;
    __device__ __forceinline__ explicit LogWeight(double temperature, double base = 1)
        : best(row.best), lift(temperature < 1e-300 ? 0x1p100 : 1),
          factor(base / (temperature * lift)) {}
    __device__ __forceinline__ double operator()(double y) const {
        return (y - best) * lift * factor;
    }
    /* No two floats lie so close that the lift would matter. */
    __device__ __forceinline__ double of_float(float x) const { return (x - best) * factor; }
};

/* 2^x for x in [-1000, 0], within 5e-14 and in half the time of exp. 2^0 is 1. */
DEVICE double quick_exp2(double x) {
    const double shifted = x + 0x1.8p52, f = x - (shifted - 0x1.8p52); /* its low bits are x's */
    double series = fma(f, fma(f, 1.0201379249191951e-07, 1.3255218469118063e-06), 1.5252695098318032e-05);
    series = fma(f, fma(f, series, 0.00015403455878997132), 0.0013333558166946139);
    series = fma(f, fma(f, series, 0.009618129159372189), 0.05550410866481588);
    series = fma(f, fma(f, fma(f, series, 0.24022650695813066), 0.693147180559945), 1.0);
    return __longlong_as_double(
        __double_as_longlong(series) + (long long)((uint64_t)__double_as_longlong(shifted) << 52));
}

struct Mass {
    double total, moment; /* of w, and of w ln w */
    __device__ __forceinline__ double entropy() const {
        return fmax(log(total) - moment / total, 0.0);
    }
};

/* What lies further down than the noise reaches weighs under 1e-12 in all. */
DEVICE double least_weighed(double temperature) {
    return lk_least_with_weight(exp(-LK_NOISE_REACH), row.best, temperature);
}

/* For x <= 0. It compares as integers, which leaves the float64 units free. */
DEVICE double at_least_minus_1000(double x) {
    const uint64_t bits = (uint64_t)__double_as_longlong(x);
    return __longlong_as_double(
        (long long)((uint64_t)min((uint32_t)(bits >> 32), 0xc08f4000u) << 32 | (uint32_t)bits));
}

NOINLINE Mass exact_mass(Token last, double temperature) {
    Mass own = {0, 0};
    const LogWeight log2_weight(temperature, LOG2E);
    auto add = [&](double exponent) {
        exponent = at_least_minus_1000(exponent);
        const double weight = quick_exp2(exponent);
        own.total += weight;
        own.moment = fma(weight, exponent, own.moment);
    };
    visit_range(
        least_weighed(temperature), last,
        [&](int, const float *x) {
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) add(log2_weight.of_float(x[i]));
        },
        [&](Token token) { add(log2_weight(token.y)); });
    return {block_sum(own.total), block_sum(own.moment) / LOG2E};
}

/* Of the tokens from `floor` up to the bound. */
NOINLINE double count_tokens(double floor, Token last) {
    int own = 0;
    visit_range(floor, last, [&](int, const float *x) { own += count_finite(x); }, [&](Token) { own++; });
    return block_sum(own);
}

/* A top that was rounded must lie near its block's best token, as this temperature sees it. */
DEVICE bool table_has_mass(double temperature) {
    return row.mass_temperature == temperature &&
           (row.exact_tops || fabs(row.best) + 1e-30 < fmin(temperature * 0x1p22, 1e38));
}

NOINLINE Mass table_mass() {
    const double best = row.best, scale = row.mass_scale;
    const bool moments = wants_moments();
    Mass own = {0, 0};
    FOR_OWN_ENTRIES(at) {
        Entry entry = row.table[at];
        float exponent = (float)((entry.top - best) * scale), factor = fast_exp2(exponent);
        if (!(factor > 0)) continue;
        own.total += factor * entry.mass;
        if (moments) own.moment += factor * fmaf(exponent, entry.mass, row.extras[at]);
    }
    return {block_sum(own.total), moments ? block_sum(own.moment) / LOG2E : 0};
}

/* As precise as a reported value must be. */
DEVICE Mass reported_mass(double temperature) {
    return table_has_mass(temperature) ? table_mass() : exact_mass(WHOLE_ROW, temperature);
}

/* Within MASS_ERROR, at the table's temperature. */
NOINLINE double approx_mass_before(Token token) {
    const double best = row.best, scale = row.mass_scale;
    double own = 0;
    const float top = row.top, narrow = (float)scale;
    const float shift = (float)((top - best) * scale); /* The best may be a sparse token's y. */
    visit_range(
        -INFINITY, {token.y, token.id, true},
        [&](int, const float *x) {
            float sum = 0;
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) sum += fast_exp2(fmaf(x[i] - top, narrow, shift));
            own += sum;
        },
        [&](Token other) { own += fast_exp2((float)((other.y - best) * scale)); });
    return block_sum(own);
}
