/* Writing whole rows of float32. */
#pragma once

#include "approximate.h"
#include "load.h"

static __attribute__((noinline)) void store_partial(const lk_row *row, int32_t block,
                                                    const float *values, float *out) {
    for (int32_t i = 0, id = block * LK_BLOCK; i < LK_BLOCK; i++, id++)
        if (id >= row->begin && id < row->end) out[id - row->begin] = values[i];
}

/* False for NaN and infinities too, whose bits are greater still. */
LK_INLINE bool squares_within(const vf v[VECTORS], float limit) {
    vu most = (vu)(v[0] * v[0]);
    UNROLL for (int i = 1; i < VECTORS; i++) most = u_max(most, (vu)(v[i] * v[i]));
    return v_at_least(v_splat(limit), (vf)most) == ALL_LANES;
}

LK_INLINE vf log_weight(const lk_map *how, bool capped, vf keys) {
    /* In base 2, a token masked with the lowest float would overflow. */
    if (!capped) return v_fma(keys - how->curve.top, v_splat(how->scale), v_splat(how->shift));
    return v_fma(gap(&how->curve, true, keys), v_splat((float)LK_LN2), v_splat(how->shift));
}

/* Like sum_blocks, for blocks that lie in place. A softcap stops at one that holds more than
 * near_softcap takes. Log weights follow a scan, and keep a ban at -inf by themselves. */
LK_INLINE int32_t map_in_place_as(reader from, lk_dtype access, lk_map how, int32_t first,
                                  float *out) {
    const near_cap near = near_cap_of(from.row->cap);
    const bool caps = how.kind == LK_MAP_SOFTCAP;
    int32_t block = first;
    from.access = access;
    from.live = NULL;
    ROLLED for (; is_in_place(from, block); block++, out += LK_BLOCK) {
        vf v[VECTORS];
        prefetch_ahead(items_in_place(from, block), access);
        load_in_place(from, block, v);
        if (caps && !squares_within(v, near.limit)) break;
        UNROLL for (int i = 0; i < VECTORS; i++) v_store(
            out + LANES * i, caps ? near_softcap(v[i], &near) : log_weight(&how, false, v[i]));
    }
    return block - first;
}

/* The same for logits far beyond the cap. It stops at a block that near_softcap takes, or that may
 * hold a ban or a bad token. */
static __attribute__((noinline)) int32_t cap_far_blocks(const lk_row *row, int32_t first,
                                                        float *out) {
    const reader from = reader_of(row);
    const float cap = (float)row->cap, slope = (float)(-2 * LK_LOG2E / row->cap);
    const float near = near_cap_of(row->cap).limit;
    int32_t block = first;
    ROLLED for (; is_in_place(from, block); block++, out += LK_BLOCK) {
        vf v[VECTORS], less_one[VECTORS];
        load_in_place(from, block, v);
        if (squares_within(v, near) || !squares_within(v, 6e4f * 6e4f)) break;
        UNROLL for (int i = 0; i < VECTORS; i++) {
            less_one[i] = softcap_exponential(v[i], slope);
            v_pin(less_one[i]); /* so that the divisions overlap */
        }
        UNROLL for (int i = 0; i < VECTORS; i++)
            v_store(out + LANES * i, softcap_from(v[i], less_one[i], cap));
    }
    return block - first;
}

/* Writes a run of blocks that need no care. Returns how many. */
LK_INLINE int32_t map_plain_blocks(reader from, const lk_map *how, int32_t first, float *out) {
    if (from.row->live || how->floor > from.row->least_key) return 0;
    if (how->kind == LK_MAP_KEY)
        return from.count ? 0 : sum_blocks(from.row, first, from.row->blocks, out);
    if (!is_in_place(from, first) || (how->kind == LK_MAP_LOG_WEIGHT && from.row->cap > 0))
        return 0;
    const int32_t done = from.access == LK_FLOAT32
                             ? map_in_place_as(from, LK_FLOAT32, *how, first, out)
                             : map_in_place_as(from, from.access, *how, first, out);
    return done || how->kind != LK_MAP_SOFTCAP ? done : cap_far_blocks(from.row, first, out);
}

/* A block is read whole before it is written, so `out` may be one of the inputs. */
LK_INLINE float map_as(const lk_row *row, lk_map_kind kind, lk_map how, float *out) {
    const reader from = reader_of(row);
    const int32_t begin = row->begin, end = row->end;
    const float cap = (float)row->cap, slope = (float)(-2 * LK_LOG2E / row->cap);
    vf top = v_splat(-INFINITY);
    v_nans nans[2] = {NO_NANS, NO_NANS};
    how.kind = kind;
    for (int32_t first = begin & -LK_BLOCK; first < end; first += LK_BLOCK) {
        bool whole = first >= begin && first + LK_BLOCK <= end;
        int32_t plain =
            whole ? map_plain_blocks(from, &how, first / LK_BLOCK, out + (first - begin)) : 0;
        if (plain) {
            top = v_max(top, v_splat(0));
            first += (plain - 1) * LK_BLOCK;
            continue;
        }
        vf v[VECTORS];
        float partial[LK_BLOCK], *to = whole ? out + (first - begin) : partial;
        load_keys(from, first / LK_BLOCK, v);
        top = v_max(top, block_maximum(v, nans));
        UNROLL for (int i = 0; i < VECTORS; i++) {
            vf value = kind == LK_MAP_SOFTCAP ? softcap(v[i], cap, slope) : v[i];
            if (kind == LK_MAP_LOG_WEIGHT) value = log_weight(&how, how.curve.linear > 0, value);
            v_store(to + LANES * i, v_select(v[i] >= how.floor, value, v_splat(-INFINITY)));
        }
        if (!whole) store_partial(row, first / LK_BLOCK, partial, out);
    }
    return v_saw_nan(nans[0]) || v_saw_nan(nans[1]) ? NAN : v_greatest(top);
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
