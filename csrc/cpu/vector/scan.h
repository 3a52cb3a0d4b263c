/* The one full read of a row: each block's greatest key, and whether any key is NaN. */
#pragma once

#include "load.h"

enum { PAIRS = LANES / 2 };

/* One vector of the maxima of LANES blocks, from the folded maxima of their pairs. */
LK_INLINE vf fold_pairs(vf folded[PAIRS]) {
    UNROLL for (int level = 1; level < 4; level++) {
        const int count = PAIRS >> level;
        UNROLL for (int i = 0; i < count; i++) {
            folded[i] = v_fold(folded[2 * i], folded[2 * i + 1], level);
        }
    }
    return folded[0];
}

LK_INLINE vf widen_halves(lk_dtype dtype, vh halves, int part) {
    /* The order of the lanes does not matter here. */
    if (dtype == LK_BFLOAT16) return (vf)(part ? (vu)halves & 0xffff0000u : (vu)halves << 16);
    return v_load_f16((const char *)&halves + 2 * LANES * part);
}

/* Half floats are compared as integers, twice as many at a time. The greatest is the signed
 * maximum, or the minimum if all are negative. A negative NaN shows only in the unsigned maximum.
 */
LK_INLINE vf maximum_of_halves(lk_dtype dtype, const char *items, v_nans *nans, vuh *lowest) {
    vh high = (vh)v_load(items), low = high;
    vuh own = (vuh)high;
    UNROLL for (int i = 1; i < VECTORS / 2; i++) {
        vf v = v_load(items + sizeof v * (size_t)i);
        v_pin(v);
        high = h_max(high, (vh)v), low = h_min(low, (vh)v), own = uh_max(own, (vuh)v);
    }
    *lowest = uh_max(*lowest, own);
    vh most = h_select(high < 0, low, high);
    vf even = widen_halves(dtype, most, 0), odd = widen_halves(dtype, most, 1);
    *nans = v_note_nan(*nans, even, odd);
    return v_max(even, odd);
}

LK_INLINE vf maximum_in_place(reader from, int32_t block, v_nans nans[2], vuh *lowest) {
    prefetch_ahead(items_in_place(from, block), from.access);
    if (from.access != LK_FLOAT32 && (!from.live || from.live[block] == UINT64_MAX))
        return maximum_of_halves(from.access, items_in_place(from, block), nans, lowest);
    vf v[VECTORS];
    load_in_place(from, block, v);
    return block_maximum(v, nans);
}

LK_INLINE vf scan_group_in_place(reader from, int32_t first, v_nans nans[4]) {
    vf folded[PAIRS];
    vuh lowest = {0};
    /* Unrolled further, the loads outrun what the prefetchers can follow. */
    ROLLED for (int pair = 0; pair < PAIRS; pair++) {
        vf even = maximum_in_place(from, first + 2 * pair, nans, &lowest);
        folded[pair] =
            v_fold(even, maximum_in_place(from, first + 2 * pair + 1, nans + 2, &lowest), 0);
    }
    if (from.access != LK_FLOAT32)
        nans[1] = v_note_nan(nans[1], widen_halves(from.access, (vh)lowest, 0),
                             widen_halves(from.access, (vh)lowest, 1));
    return fold_pairs(folded);
}

static __attribute__((noinline)) vf scan_any_group(const lk_row *row, int32_t first, bool *nan) {
    uint64_t any_live = !row->live;
    for (int32_t block = first; row->live && block < first + LANES && block < row->blocks; block++)
        any_live |= row->live[block];
    if (!any_live) return v_splat(-INFINITY);
    vf most[LANES], folded[PAIRS];
    v_nans nans[2] = {NO_NANS, NO_NANS};
    const reader from = reader_of(row);
    UNROLL for (int i = 0; i < LANES; i++) most[i] = v_splat(-INFINITY);
    const int32_t end = first + LANES < row->blocks ? first + LANES : row->blocks;
    for (int32_t block = first; block < end; block++) {
        float *own = (float *)(most + (block - first));
        block += is_lone_float64(row) ? sum_blocks_as(row, block, end - block, true, true, own)
                                      : sum_blocks_as(row, block, end - block, true, false, own);
        if (block == end || !lk_row_dense_bits(row, block)) continue;
        vf v[VECTORS];
        load_keys(from, block, v);
        most[block - first] = block_maximum(v, nans);
    }
    UNROLL for (int i = 0; i < PAIRS; i++) folded[i] = v_fold(most[2 * i], most[2 * i + 1], 0);
    *nan |= v_saw_nan(nans[0]) || v_saw_nan(nans[1]);
    return fold_pairs(folded);
}

/* With the access and the lack of a mask as constants, the loop holds no dispatch. */
LK_INLINE float scan_as(reader from, lk_dtype access, const uint64_t *live) {
    from.access = access;
    from.live = live;
    float *maxima = from.row->scratch.maxima;
    vf top = v_splat(-INFINITY);
    v_nans nans[4] = {NO_NANS, NO_NANS, NO_NANS, NO_NANS};
    bool nan = false;
    for (int32_t first = 0, blocks = from.row->blocks; first < blocks; first += LANES) {
        vf most = is_in_place(from, first) && is_in_place(from, first + LANES - 1)
                      ? scan_group_in_place(from, first, nans)
                      : scan_any_group(from.row, first, &nan);
        v_store(maxima + first, most);
        top = v_max(top, most);
    }
    UNROLL for (int i = 0; i < 4; i++) nan |= v_saw_nan(nans[i]);
    return nan ? NAN : v_greatest(top);
}

LK_INLINE float scan_with(reader from, const uint64_t *live) {
    return from.access == LK_FLOAT16    ? scan_as(from, LK_FLOAT16, live)
           : from.access == LK_BFLOAT16 ? scan_as(from, LK_BFLOAT16, live)
                                        : scan_as(from, LK_FLOAT32, live);
}

static float scan(const lk_row *row) {
    reader from = reader_of(row);
    return from.live ? scan_with(from, from.live) : scan_with(from, NULL);
}
