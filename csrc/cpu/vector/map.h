/* Writing whole rows of float32. */
#pragma once

#include "approximate.h"
#include "load.h"

static __attribute__((noinline)) void store_partial(const lk_row *row, int32_t block,
                                                    const float *values, float *out) {
    for (int32_t i = 0, id = block * LK_BLOCK; i < LK_BLOCK; i++, id++)
        if (id >= row->begin && id < row->end) out[id - row->begin] = values[i];
}

/* A block is read whole before it is written, so `out` may be one of the inputs. */
LK_INLINE float map_as(const lk_row *row, lk_map_kind kind, lk_map how, float *out) {
    const float cap = (float)row->cap, slope = (float)(-2 * LK_LOG2E / row->cap);
    vf top = v_splat(-INFINITY);
    v_nans nans = NO_NANS;
    for (int32_t block = row->begin / LK_BLOCK; block < row->blocks; block++) {
        vf v[VECTORS];
        load_keys(row, row->access, block, v);
        top = v_max(top, block_maximum(v, &nans));
        UNROLL for (int i = 0; i < VECTORS; i++) {
            vf value = v[i];
            if (kind == LK_MAP_SOFTCAP) value = softcap(value, cap, slope);
            if (kind == LK_MAP_LOG_WEIGHT)
                value = v_fma(gap(&how.curve, how.curve.linear > 0, value), v_splat((float)LK_LN2),
                              v_splat(how.shift));
            v[i] = v_select(v[i] >= how.floor, value, v_splat(-INFINITY));
        }
        float partial[LK_BLOCK];
        bool whole = is_whole(row, block, 1);
        float *to = whole ? out + (block * LK_BLOCK - row->begin) : partial;
        UNROLL for (int i = 0; i < VECTORS; i++) v_store(to + LANES * i, v[i]);
        if (!whole) store_partial(row, block, partial, out);
    }
    return v_saw_nan(nans) ? NAN : v_greatest(top);
}

static float map(const lk_row *row, const lk_map *how, float *out) {
    return how->kind == LK_MAP_KEY       ? map_as(row, LK_MAP_KEY, *how, out)
           : how->kind == LK_MAP_SOFTCAP ? map_as(row, LK_MAP_SOFTCAP, *how, out)
                                         : map_as(row, LK_MAP_LOG_WEIGHT, *how, out);
}

static void fill(float *out, size_t count, float value) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) v_store(out + i, v_splat(value));
    for (; i < count; i++) out[i] = value;
}

static void add_logs(float *sums, const float *terms, size_t count) {
    for (size_t i = 0; i < count; i += LANES) {
        vf a = v_load(sums + i), b = v_load(terms + i), high = v_max(a, b), low = v_min(a, b);
        vf ratio = power_value(split_power(clamp_exponent((low - high) * (float)LK_LOG2E)));
        v_store(sums + i, v_select(low > -INFINITY, high + log_one_plus(ratio), high));
    }
}
