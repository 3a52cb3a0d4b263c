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

struct Mass {
    double total, moment; /* of w, and of w ln w */
    __device__ __forceinline__ void add(double exponent) {
        const double weight = exp(exponent);
        if (weight > 0) total += weight, moment += weight * exponent;
    }
    __device__ __forceinline__ double entropy() const {
        return fmax(log(total) - moment / total, 0.0);
    }
};

/* What lies further down than the noise reaches weighs under 1e-12 in all. */
DEVICE double least_weighed(double temperature) {
    return lk_least_with_weight(exp(-LK_NOISE_REACH), row.best, temperature);
}

NOINLINE Mass sum_weights(Token last, double temperature) {
    double total = 0, moment = 0;
    const LogWeight log2_weight(temperature, LOG2E);
    visit_range(
        least_weighed(temperature), last,
        [&](int, const float *x) {
            add_weights(x, log2_weight.best, log2_weight.factor, total, moment);
        },
        [&](Token token) {
            const double exponent = log2_weight(token.y), weight = quick_exp2(exponent);
            total += weight, moment = fma(weight, exponent, moment);
        });
    return {block_sum(total), block_sum(moment) / LOG2E};
}

DEVICE bool has_sums(Token last, double temperature) {
    return last.y == -INFINITY && row.sums_temperature == temperature;
}

DEVICE Mass exact_mass(Token last, double temperature) {
    if (has_sums(last, temperature)) return {row.sums.first, row.sums.second / LOG2E};
    return sum_weights(last, temperature);
}

/* Of the tokens from `floor` up to the bound. */
NOINLINE double count_tokens(double floor, Token last) {
    int own = 0;
    visit_range(
        floor, last, [&](int, const float *x) { own += count_finite(x); }, [&](Token) { own++; });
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
