/* The scan, with the sum of the weights from the same loads. */
#pragma once

#include "approximate.h"
#include "mass.h"
#include "scan.h"

/* Each of a pair takes 32 roundings in a group of LANES blocks. */
typedef struct group_sums {
    vf total[2], moment[2];
} group_sums;

/* Returns the block's lanewise maximum. A NaN passes the clamp, and spoils the sums. */
LK_INLINE vf weigh_block(lk_dtype access, const char *items, float top, float slope,
                         bool total_only, group_sums *sums) {
    const vf deepest = v_splat(LEAST_EXPONENT / slope);
    vf most;
    prefetch_ahead(items, access);
    UNROLL for (int i = 0; i < VECTORS; i++) {
        vf v = load_floats(access, items + i * LANES * lk_item_size(access));
        v_pin(v);
        most = i ? v_max(most, v) : v;
        const vf depth = v_max(deepest, v - top);
        const factors w = rough_factors(depth, slope);
        sums->total[i % 2] = v_fma(w.scale, w.fraction, sums->total[i % 2]);
        if (!total_only)
            sums->moment[i % 2] = v_fma(w.scale * depth, w.fraction, sums->moment[i % 2]);
    }
    return most;
}

/* Returns the maxima of the group's blocks. */
LK_INLINE vf weigh_group(reader from, int32_t first, float top, float slope, bool total_only,
                         group_sums *out) {
    group_sums sums = {0};
    vf most[LANES], folded[PAIRS];
    if (is_in_place(from, first) && is_in_place(from, first + LANES - 1)) {
        ROLLED for (int i = 0; i < LANES; i++) most[i] = weigh_block(
            from.access, items_in_place(from, first + i), top, slope, total_only, &sums);
    } else {
        ROLLED for (int i = 0; i < LANES; i++) {
            vf keys[VECTORS];
            most[i] = v_splat(-INFINITY);
            if (!lk_row_dense_bits(from.row, first + i)) continue;
            load_keys(from, first + i, keys);
            most[i] = weigh_block(LK_FLOAT32, (const char *)keys, top, slope, total_only, &sums);
        }
    }
    *out = sums;
    UNROLL for (int i = 0; i < PAIRS; i++) folded[i] = v_fold(most[2 * i], most[2 * i + 1], 0);
    return fold_pairs(folded);
}

/* Weights are against the greatest key so far. A group that holds a greater one is weighed again,
 * which happens a few times in a row of real logits. */
LK_INLINE float scan_with_mass_as(reader from, lk_dtype access, float slope, bool total_only,
                                  lk_mass *sum) {
    from.access = access;
    from.live = NULL;
    float *maxima = from.row->scratch.maxima, top = -FLT_MAX;
    vd total = {0}, moment = {0};
    for (int32_t first = 0, again = -1, blocks = from.row->blocks; first < blocks;) {
        group_sums own;
        const vf most = weigh_group(from, first, top, slope, total_only, &own);
        if (__builtin_expect(v_at_least(v_splat(top), most) != ALL_LANES, 0)) {
            const float greater = v_greatest(most);
            if (again == first || !(greater < INFINITY)) return NAN;
            const double shift = (double)top - greater, factor = exp2(shift * slope);
            moment = factor * (moment + shift * total), total *= factor;
            top = greater, again = first;
            continue;
        }
        v_store(maxima + first, most);
        total += widened_sum(own.total[0] + own.total[1]);
        if (!total_only) moment += widened_sum(own.moment[0] + own.moment[1]);
        first += LANES;
    }
    *sum = (lk_mass){.total = d_sum(total) / ROUGH_UNIT,
                     .moment = -LK_LN2 * slope * d_sum(moment) / ROUGH_UNIT};
    return top;
}

static float scan_with_mass(const lk_row *row, float slope, bool total_only, lk_mass *sum) {
    const reader from = reader_of(row);
#define SCAN(access)                                                                               \
    (total_only ? scan_with_mass_as(from, access, slope, true, sum)                                \
                : scan_with_mass_as(from, access, slope, false, sum))
    const float top = from.access == LK_FLOAT16    ? SCAN(LK_FLOAT16)
                      : from.access == LK_BFLOAT16 ? SCAN(LK_BFLOAT16)
                                                   : SCAN(LK_FLOAT32);
#undef SCAN
    if (top > -FLT_MAX && isfinite(sum->total + sum->moment)) return top;
    sum->total = NAN;
    return scan(row);
}
