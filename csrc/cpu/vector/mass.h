/* Sums of weights: fast in float32, or exact in float64. */
#pragma once

#include "approximate.h"
#include "load.h"

LK_INLINE vd widened_sum(vf v) { return v_widen(v, 0) + v_widen(v, 1); }

enum { TOTAL, MOMENT, SURE, MAYBE, SUMS };

/* Makes the first `sums` of these. A float32 sum takes at most 64 / LANES + LANES <= 20 roundings
 * before it goes to float64. */
LK_INLINE lk_mass mass_as(const lk_row *row, lk_curve curve, lk_mass_query query, bool capped,
                          int sums) {
    const reader from = reader_of(row);
    vd wide[SUMS] = {{0}};
    for (int32_t first = 0; first < row->blocks; first += LANES) {
        vf most = v_load(row->scratch.maxima + first), group[SUMS] = {{0}};
        uint32_t open =
            v_at_least(most, v_splat(query.from)) & ~v_at_least(most, v_splat(query.to));
        if (!open) continue;
        for (; open; open &= open - 1) {
            int32_t block = first + __builtin_ctz(open);
            float sure = block < query.tie_block ? query.maybe : query.sure;
            float maybe = query.tie_block >= 0 && block > query.tie_block ? sure : query.maybe;
            vf v[VECTORS], part[SUMS];
            load_keys(from, block, v);
            vf exponents[VECTORS];
            UNROLL for (int i = 0; i < VECTORS; i++) {
                exponents[i] = clamp_exponent(gap(&curve, capped, v[i]));
                if (capped) v_pin(exponents[i]); /* so that the divisions overlap */
            }
            UNROLL for (int i = 0; i < VECTORS; i++) {
                vf t = exponents[i], w = quick_power(t);
                vf sure_w = (vf)((vi)w & (v[i] >= sure)), maybe_w = (vf)((vi)w & (v[i] >= maybe));
                part[TOTAL] = i ? part[TOTAL] + w : w;
                part[MOMENT] = i ? v_fma(w, t, part[MOMENT]) : w * t;
                part[SURE] = i ? part[SURE] + sure_w : sure_w;
                part[MAYBE] = i ? part[MAYBE] + maybe_w : maybe_w;
            }
            UNROLL for (int sum = 0; sum < sums; sum++) group[sum] += part[sum];
        }
        UNROLL for (int sum = 0; sum < sums; sum++) wide[sum] += widened_sum(group[sum]);
    }
    return (lk_mass){d_sum(wide[TOTAL]), -LK_LN2 * d_sum(wide[MOMENT]), d_sum(wide[SURE]),
                     d_sum(wide[MAYBE])};
}

static lk_mass mass(const lk_row *row, const lk_curve *curve, const lk_mass_query *query) {
    bool ranked = query->maybe < INFINITY;
    if (curve->linear > 0)
        return ranked ? mass_as(row, *curve, *query, true, SUMS)
                      : mass_as(row, *curve, *query, true, SURE);
    return ranked              ? mass_as(row, *curve, *query, false, SUMS)
           : query->total_only ? mass_as(row, *curve, *query, false, MOMENT)
                               : mass_as(row, *curve, *query, false, SURE);
}

static double mass_of_maxima(const lk_row *row, const lk_curve *shared, float below) {
    const lk_curve curve = *shared;
    vd sum = {0};
    for (int32_t block = 0; block < row->blocks; block += LANES) {
        vf most = v_load(row->scratch.maxima + block);
        vf w = quick_power(clamp_exponent(gap(&curve, curve.linear > 0, most)));
        sum += widened_sum((vf)((vi)w & (most < below)));
    }
    return d_sum(sum);
}

/* Eight running sums on every instruction set, so that all give the same bits. */
enum { RUNS = 8, PARTS = RUNS / WIDE_LANES };

/* The next eight values, with -inf past the end. */
LK_INLINE void load_run(const double *y, size_t left, vd run[PARTS]) {
    double tail[RUNS];
    if (__builtin_expect(left < RUNS, 0)) {
        for (size_t i = 0; i < RUNS; i++) tail[i] = i < left ? y[i] : -INFINITY;
        y = tail;
    }
    UNROLL for (int part = 0; part < PARTS; part++) run[part] = d_load(y + WIDE_LANES * part);
}

LK_INLINE double sum_runs(const vd sums[PARTS]) {
    double sum = 0;
    UNROLL for (int i = 0; i < RUNS; i++) sum += sums[i / WIDE_LANES][i % WIDE_LANES];
    return sum;
}

LK_INLINE void weigh_runs(const double *y, size_t left, int runs, lk_weighing by, double *weights,
                          vd total[PARTS], vd moment[PARTS]) {
    const scaling to_z = scaling_of(by.best, by.temperature);
    vd z[4 * PARTS], w[4 * PARTS];
    vq counts[4 * PARTS];
    UNROLL for (int run = 0; run < runs; run++) load_run(y + RUNS * run, left, z + PARTS * run);
    UNROLL for (int i = 0; i < runs * PARTS; i++) {
        counts[i] = (vq)(z[i] >= by.floor);
        z[i] = scaled_gap(to_z, z[i]);
        counts[i] &= (vq)(z[i] >= LEAST_LOG_WEIGHT);
        z[i] = (vd)((vq)z[i] & counts[i]);
    }
    UNROLL for (int i = 0; i < runs * PARTS; i++) w[i] = (vd)((vq)exact_exp(z[i]) & counts[i]);
    UNROLL for (int i = 0; i < runs * PARTS; i++) {
        d_store(weights + WIDE_LANES * i, w[i]);
        total[i % PARTS] += w[i];
        moment[i % PARTS] -= w[i] * z[i];
    }
}

static lk_mass weigh(const double *y, size_t count, lk_weighing by, double *weights) {
    /* One exp is a long chain, so several go at once. */
    enum { TOGETHER = PARTS < 4 ? 4 / PARTS : 1 };
    vd total[PARTS] = {{0}}, moment[PARTS] = {{0}};
    size_t i = 0;
    ROLLED for (; i + TOGETHER * RUNS <= count; i += TOGETHER * RUNS)
        weigh_runs(y + i, RUNS, TOGETHER, by, weights + i, total, moment);
    ROLLED for (; i < count; i += RUNS)
        weigh_runs(y + i, count - i, 1, by, weights + i, total, moment);
    return (lk_mass){.total = sum_runs(total), .moment = sum_runs(moment)};
}

static lk_moments moments(const double *y, size_t count, double best) {
    vd finite[PARTS] = {{0}}, sum[PARTS] = {{0}}, squares[PARTS] = {{0}}, run[PARTS];
    for (size_t first = 0; first < count; first += RUNS) {
        load_run(y + first, count - first, run);
        UNROLL for (int part = 0; part < PARTS; part++) {
            vq counts = (vq)(run[part] >= -DBL_MAX);
            vd under = (vd)((vq)(run[part] - best) & counts);
            finite[part] += (vd)((vq)d_splat(1) & counts);
            sum[part] += under;
            squares[part] += under * under;
        }
    }
    return (lk_moments){sum_runs(finite), sum_runs(sum), sum_runs(squares)};
}
