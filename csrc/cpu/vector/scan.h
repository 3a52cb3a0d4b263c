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

LK_INLINE vf scan_group_in_place(reader from, int32_t first, v_nans nans[4]) {
    vf folded[PAIRS], v[VECTORS];
    /* Unrolled further, the loads outrun what the prefetchers can follow. */
    ROLLED for (int pair = 0; pair < PAIRS; pair++) {
        prefetch_ahead(items_in_place(from, first + 2 * pair), from.access);
        prefetch_ahead(items_in_place(from, first + 2 * pair + 1), from.access);
        load_in_place(from, first + 2 * pair, v);
        vf even = block_maximum(v, nans);
        load_in_place(from, first + 2 * pair + 1, v);
        folded[pair] = v_fold(even, block_maximum(v, nans + 2), 0);
    }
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
    int32_t summed = row->live ? 0 : sum_blocks_as(row, first, LANES, true, (float *)most);
    for (int32_t block = first + summed; block < first + LANES && block < row->blocks; block++) {
        if (!lk_row_dense_bits(row, block)) continue;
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
