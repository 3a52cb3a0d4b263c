/* Float64 sums over many tokens. */
#pragma once

#include "row.cuh"

/* Each 2^x for x <= 0, within 5e-14 and in half the time of exp. 2^0 is 1. An x under -1000 becomes
 * about that. The steps of all are taken together, or each would wait for its last. */
template <int COUNT> DEVICE void quick_exp2(double x[COUNT], double powers[COUNT]) {
    constexpr double TERMS[] = {1.0201379249191951e-07, 1.3255218469118063e-06,
                                1.5252695098318032e-05, 0.00015403455878997132,
                                0.0013333558166946139,  0.009618129159372189,
                                0.05550410866481588,    0.24022650695813066,
                                0.693147180559945,      1};
    double shifted[COUNT], fractions[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) { /* The high word alone decides that. */
        const uint64_t bits = (uint64_t)__double_as_longlong(x[i]);
        const uint64_t high = min((uint32_t)(bits >> 32), 0xc08f4000u);
        x[i] = __longlong_as_double((long long)(high << 32 | (uint32_t)bits));
        shifted[i] = x[i] + 0x1.8p52; /* Its low bits are the nearest integer. */
        fractions[i] = x[i] - (shifted[i] - 0x1.8p52);
        powers[i] = TERMS[0];
    }
#pragma unroll
    for (int term = 1; term < 10; term++) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) powers[i] = fma(powers[i], fractions[i], TERMS[term]);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        powers[i] =
            __longlong_as_double(__double_as_longlong(powers[i]) +
                                 (long long)((uint64_t)__double_as_longlong(shifted[i]) << 52));
}

DEVICE double quick_exp2(double x) {
    double power;
    quick_exp2<1>(&x, &power);
    return power;
}

/* Adds w and w log2 w for a lane's x, where log2 w is (x - top) * scale. */
DEVICE void add_weights(const float *x, double top, double scale, double &total, double &moment) {
#pragma unroll
    for (int half = 0; half < PER_LANE; half += 4) {
        double exponents[4], weights[4];
#pragma unroll
        for (int i = 0; i < 4; i++) exponents[i] = (x[half + i] - top) * scale;
        quick_exp2<4>(exponents, weights);
#pragma unroll
        for (int i = 0; i < 4; i++)
            total += weights[i], moment = fma(weights[i], exponents[i], moment);
    }
}

/* Adds x - top and its square for a lane's finite x. */
DEVICE void add_depths(const float *x, double top, double &sum, double &squares) {
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        const double depth = x[i] > -INFINITY ? x[i] - top : 0;
        sum += depth, squares = fma(depth, depth, squares);
    }
}

DEVICE int count_finite(const float *x) {
    int count = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) count += x[i] > -INFINITY;
    return count;
}

/* For `row.sums`: LOG2E over their temperature, or 0 if they are of the y. */
DEVICE double scale_of_sums() {
    return row.sums_temperature > 0 ? LOG2E / row.sums_temperature : 0;
}

/* The same sums, taken from a top that is no less. No term changes its sign, so none cancel. */
DEVICE RowSums raised(const RowSums &sums, double top, double scale) {
    if (!sums.count) return {top, 0, 0, 0};
    double shift = sums.top - top, factor;
    if (!scale)
        return {top, sums.count, sums.first + sums.count * shift,
                sums.second + shift * (2 * sums.first + sums.count * shift)};
    quick_exp2<1>(&(shift *= scale), &factor);
    return {top, sums.count, sums.first * factor, fma(shift, sums.first, sums.second) * factor};
}

/* Of all threads' sums, which have the same top. */
DEVICE RowSums block_total(const RowSums &own) {
    return {own.top, block_sum(own.count), block_sum(own.first), block_sum(own.second)};
}

/* The leader has those of each thread block that has read. */
static __shared__ RowSums sums_by_reader[LK_MAX_CLUSTER_SIZE];

/* Joins those and the sparse tokens, once the row has its best. */
NOINLINE void finish_sums() {
    const double scale = scale_of_sums(), best = row.best;
    const int readers = job.cluster_size - (job.cluster_size >= MIN_CLUSTER_WITH_IDLE_LEADER);
    RowSums own = {best, 0, 0, 0};
    if (thread() < readers) own = raised(sums_by_reader[thread()], best, scale);
    FOR_SHARE(place, 0, row.sparse.count) {
        if (row.sparse.y[place] == -INFINITY) continue;
        const RowSums one = raised({row.sparse.y[place], 1, scale ? 1.0 : 0, 0}, best, scale);
        own = {best, own.count + 1, own.first + one.first, own.second + one.second};
    }
    own = block_total(own);
    if (!thread()) row.sums = own;
    __syncthreads();
}
