/* The one full read of a row: each block's greatest key, and whether any key is NaN. */
#pragma once

#include "load.h"

enum { LAST_LEVEL = LANES == 16 ? 4 : LANES == 8 ? 3 : 2 };

/* Folds as soon as two partial results of one level exist, so few registers are live. */
LK_INLINE void fold_in(vf partial[], vf most, int i) {
    int level = 0;
    UNROLL for (int below = 0; below < LAST_LEVEL; below++) {
        if (level == below && i >> below & 1) most = v_fold(partial[level++], most, below);
    }
    partial[level] = most;
}

/* The maxima of LANES whole blocks in place. */
LK_INLINE vf scan_whole_group(lk_dtype dtype, const char *items, const uint64_t *live,
                              v_nans *nans) {
    vf partial[LAST_LEVEL + 1] = {{0}}, v[VECTORS];
    v_nans other_nans = *nans; /* two chains, or their latency would set the pace */
    UNROLL for (int i = 0; i < LANES; i++) {
        load_items(dtype, items + i * LK_BLOCK * lk_item_size(dtype), v);
        if (live) keep_dense(v, live[i]);
        fold_in(partial, block_maximum(v, i % 2 ? nans : &other_nans), i);
    }
    *nans = v_merge_nans(*nans, other_nans);
    return partial[LAST_LEVEL];
}

static __attribute__((noinline)) vf scan_any_group(const lk_row *row, int32_t first, bool *nan) {
    vf most[LANES], partial[LAST_LEVEL + 1] = {{0}}, v[VECTORS];
    v_nans nans = NO_NANS;
    UNROLL for (int i = 0; i < LANES; i++) most[i] = v_splat(-INFINITY);
    for (int32_t block = first; block < first + LANES && block < row->blocks; block++) {
        if (block < row->begin / LK_BLOCK) continue;
        load_keys(row, row->access, block, v);
        most[block - first] = block_maximum(v, &nans);
    }
    UNROLL for (int i = 0; i < LANES; i++) fold_in(partial, most[i], i);
    *nan |= v_saw_nan(nans);
    return partial[LAST_LEVEL];
}

LK_INLINE float scan_as(const lk_row *row, lk_dtype access, const uint64_t *live) {
    float *maxima = row->scratch.maxima;
    vf top = v_splat(-INFINITY);
    v_nans nans = NO_NANS;
    bool nan = false;
    for (int32_t first = 0; first < row->blocks; first += LANES) {
        vf most;
        if (access != LK_STAGED && __builtin_expect(is_whole(row, first, LANES), 1))
            most = scan_whole_group(
                access, block_start(row, row->scratch.members, first, lk_item_size(access)),
                live ? live + first : NULL, &nans);
        else
            most = scan_any_group(row, first, &nan);
        v_store(maxima + first, most);
        top = v_max(top, most);
    }
    return nan || v_saw_nan(nans) ? NAN : v_greatest(top);
}

static float scan(const lk_row *row) {
    return row->live ? FOR_ACCESS(row, scan_as, row->live) : FOR_ACCESS(row, scan_as, NULL);
}
