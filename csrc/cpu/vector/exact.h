/* Sums in float64. */
#pragma once

#include "approximate.h"
#include "load.h"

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
    UNROLL for (int i = 0; i < runs * PARTS; i++) w[i] =
        (vd)((vq)exact_power(z[i] * LK_LOG2E) & counts[i]);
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

LK_INLINE lk_mass weigh_keys_as(const lk_row *row, lk_weighing by, float least, bool floored,
                                bool total_only) {
    const reader from = reader_of(row);
    const double slope = LK_LOG2E / by.temperature;
    vd total[PARTS] = {{0}}, moment[PARTS] = {{0}};
    for (int32_t block = 0; block < row->blocks; block++) {
        if (row->scratch.maxima[block] < least) continue;
        vf room[VECTORS];
        const char *keys = (const char *)room;
        if (from.access == LK_FLOAT32 && is_in_place(from, block) &&
            (!from.live || from.live[block] == UINT64_MAX))
            keys = items_in_place(from, block);
        else
            load_keys(from, block, room);
        /* One exponential is a long chain, so the exponents are all made first. */
        vd t[WIDE_VECTORS], y[WIDE_VECTORS];
        UNROLL for (int i = 0; i < WIDE_VECTORS; i++) {
            y[i] = d_load_f32(keys + 4 * WIDE_LANES * i);
            t[i] = d_max((y[i] - by.best) * slope, d_splat(-900));
            v_pin(t[i]);
        }
        UNROLL for (int i = 0; i < WIDE_VECTORS; i++) {
            vd weight = exact_power(t[i]);
            if (floored) weight = (vd)((vq)weight & (vq)(y[i] >= by.floor));
            total[i % PARTS] += weight;
            if (!total_only) moment[i % PARTS] += weight * t[i];
        }
    }
    return (lk_mass){.total = sum_runs(total), .moment = -LK_LN2 * sum_runs(moment)};
}

static lk_mass weigh_keys(const lk_row *row, lk_weighing by, float least, bool total_only) {
    return by.floor > -INFINITY ? weigh_keys_as(row, by, least, true, false)
           : total_only         ? weigh_keys_as(row, by, least, false, true)
                                : weigh_keys_as(row, by, least, false, false);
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
