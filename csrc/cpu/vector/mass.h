/* Sums of weights in float32. */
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
    const float slope = capped ? 1 : curve.slope;
    const vf deepest = v_splat(LEAST_EXPONENT / slope);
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
            vf depths[VECTORS];
            UNROLL for (int i = 0; i < VECTORS; i++) {
                depths[i] = v_max(capped ? gap(&curve, true, v[i]) : v[i] - curve.top, deepest);
                if (capped) v_pin(depths[i]); /* so that the divisions overlap */
            }
            UNROLL for (int i = 0; i < VECTORS; i++) {
                const factors own = quick_factors(depths[i], slope);
                vf t = depths[i], w = own.scale * own.fraction;
                vf sure_w = (vf)((vi)w & (v[i] >= sure)), maybe_w = (vf)((vi)w & (v[i] >= maybe));
                part[TOTAL] = !i               ? w
                              : sums == MOMENT ? v_fma(own.scale, own.fraction, part[TOTAL])
                                               : part[TOTAL] + w;
                part[MOMENT] = i ? v_fma(w, t, part[MOMENT]) : w * t;
                part[SURE] = i ? part[SURE] + sure_w : sure_w;
                part[MAYBE] = i ? part[MAYBE] + maybe_w : maybe_w;
            }
            UNROLL for (int sum = 0; sum < sums; sum++) group[sum] += part[sum];
        }
        UNROLL for (int sum = 0; sum < sums; sum++) wide[sum] += widened_sum(group[sum]);
    }
    return (lk_mass){d_sum(wide[TOTAL]), -LK_LN2 * slope * d_sum(wide[MOMENT]), d_sum(wide[SURE]),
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
