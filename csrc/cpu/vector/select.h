/* Finding the keys that reach a floor, and a floor that k keys reach. */
#pragma once

#include "load.h"

LK_INLINE uint64_t bits_at_least(const vf v[VECTORS], float floor) {
    uint64_t bits = 0;
    UNROLL for (int i = 0; i < VECTORS; i++) bits |= (uint64_t)v_at_least(v[i], v_splat(floor))
                                                     << LANES * i;
    return bits;
}

LK_INLINE size_t append(vf v, vi id, uint32_t bits, float *keys, int32_t *ids) {
    v_store(keys, v_compress(v, bits));
    v_store(ids, v_compress((vf)id, bits));
    return (size_t)__builtin_popcount(bits);
}

LK_INLINE size_t append_keys(const vf v[VECTORS], uint64_t bits, int32_t block, float *keys,
                             int32_t *ids) {
    static const int32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    size_t count = 0;
    UNROLL for (int i = 0; i < VECTORS; i++) {
        vi id = (vi)v_load(lanes) + (block * LK_BLOCK + LANES * i);
        count += append(v[i], id, bits >> LANES * i & ALL_LANES, keys + count, ids + count);
    }
    return count;
}

static size_t keep_keys(float *keys, int32_t *ids, size_t count, float floor) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i += LANES) {
        vf v = v_load(keys + i);
        uint32_t present = count - i < LANES ? (1u << (count - i)) - 1 : ALL_LANES;
        uint32_t bits = v_at_least(v, v_splat(floor)) & present;
        kept += append(v, (vi)v_load(ids + i), bits, keys + kept, ids + kept);
    }
    return kept;
}

static size_t collect_block(const lk_row *row, int32_t block, float floor, float *keys,
                            int32_t *ids) {
    vf v[VECTORS];
    load_keys(reader_of(row), block, v);
    return append_keys(v, bits_at_least(v, floor), block, keys, ids);
}

/* A bit for each of 64 values, from `first` on, that exists and reaches the floor. */
LK_INLINE uint64_t values_at_least(const float *values, size_t first, size_t count, float floor) {
    vf v[VECTORS];
    load_items(LK_FLOAT32, (const char *)(values + first), v);
    uint64_t bits = bits_at_least(v, floor);
    return count - first < 64 ? bits & ~(UINT64_MAX << (count - first)) : bits;
}

static size_t find(const float *values, size_t count, float floor, int32_t *indices) {
    size_t found = 0;
    for (size_t first = 0; first < count; first += 64)
        for (uint64_t bits = values_at_least(values, first, count, floor); bits; bits &= bits - 1)
            indices[found++] = (int32_t)first + __builtin_ctzll(bits);
    return found;
}

static size_t collect(const lk_row *row, float floor, size_t ties) {
    const reader from = reader_of(row);
    const lk_scratch *scratch = &row->scratch;
    size_t count = 0, tied = 0, blocks = (size_t)row->blocks;
    float above = lk_next_key(floor);
    for (size_t first = 0; first < blocks; first += 64) {
        uint64_t open = values_at_least(scratch->maxima, first, blocks, floor);
        for (; open; open &= open - 1) {
            int32_t block = (int32_t)first + __builtin_ctzll(open);
            vf v[VECTORS];
            load_keys(from, block, v);
            uint64_t bits = bits_at_least(v, floor);
            if (__builtin_popcountll(bits) == 1) { /* then it is the block's maximum */
                tied += (scratch->keys[count] = scratch->maxima[block]) < above;
                scratch->ids[count++] = block * LK_BLOCK + __builtin_ctzll(bits);
            } else {
                count += append_keys(v, bits, block, scratch->keys + count, scratch->ids + count);
                tied += (size_t)__builtin_popcountll(bits & ~bits_at_least(v, above));
            }
            if (tied >= ties && floor < above) {
                if (floor >= row->top_key) return count;
                floor = above;
            }
        }
    }
    return count;
}

static size_t collect_under(const lk_row *row, float ceiling, size_t most) {
    const reader from = reader_of(row);
    size_t count = 0;
    for (int32_t block = 0; block < row->blocks && count <= most; block++) {
        vf v[VECTORS];
        load_keys(from, block, v);
        vf least = v[0];
        UNROLL for (int i = 1; i < VECTORS; i++) least = v_min(least, v[i]);
        if (v_at_least(least, v_splat(ceiling)) == ALL_LANES) continue;
        const uint64_t bits = bits_at_least(v, row->least_key) & ~bits_at_least(v, ceiling);
        count += append_keys(v, bits, block, row->scratch.keys + count, row->scratch.ids + count);
    }
    return count;
}

static size_t count_finite(const lk_row *row) {
    const reader from = reader_of(row);
    const float least = row->least_key;
    vi counts = {0};
    for (int32_t block = 0, blocks = row->blocks; block < blocks; block++) {
        vf v[VECTORS];
        load_keys(from, block, v);
        UNROLL for (int i = 0; i < VECTORS; i++) counts -= v[i] >= least;
    }
    size_t count = 0;
    for (int lane = 0; lane < LANES; lane++) count += (size_t)counts[lane];
    return count;
}

LK_INLINE size_t count_at_least(const float *keys, size_t count, float floor) {
    size_t reached = 0;
    for (size_t first = 0; first < count; first += 64) {
        vf v[VECTORS];
        load_items(LK_FLOAT32, (const char *)(keys + first), v);
        reached += (size_t)__builtin_popcountll(bits_at_least(v, floor));
    }
    return reached;
}

static float floor_of_best(float *keys, size_t count, size_t k, size_t slack, float least) {
    UNROLL for (int i = 0; i < VECTORS; i++) v_store(keys + count + LANES * i, v_splat(-INFINITY));
    size_t reached = count_at_least(keys, count, least);
    if (reached < k) return least;
    vf top = v_splat(least), negated_bottom = v_splat(-INFINITY);
    for (size_t i = 0; i < count; i += LANES) {
        vf v = v_load(keys + i);
        top = v_max(top, v);
        negated_bottom = v_max(negated_bottom, v_select(v >= least, -v, negated_bottom));
    }
    /* At least k keys reach `low`, and fewer reach `high`. Halving by value suits real rows;
     * halving by bit pattern ends within 32 steps on any. */
    int64_t low = lk_key_order(-v_greatest(negated_bottom));
    int64_t high = (int64_t)lk_key_order((float)lk_lesser(v_greatest(top), FLT_MAX)) + 1;
    for (int step = 0; high - low > 1 && reached > k + slack; step++) {
        int64_t middle = lk_key_order(lk_key_from_order((int32_t)low) / 2 +
                                      lk_key_from_order((int32_t)high) / 2);
        if (step >= 10 || middle <= low || middle >= high) middle = low + (high - low) / 2;
        size_t reach = count_at_least(keys, count, lk_key_from_order((int32_t)middle));
        low = reach >= k ? middle : low;
        high = reach >= k ? high : middle;
        reached = reach >= k ? reach : reached;
    }
    return lk_key_from_order((int32_t)low);
}

static void group_maxima(const lk_row *row, size_t groups, float *maxima) {
    for (size_t group = 0; group < groups; group += LANES) {
        vf most = v_splat(-INFINITY);
        for (size_t block = group; block < (size_t)row->blocks; block += groups)
            most = v_max(most, v_load(row->scratch.maxima + block));
        v_store(maxima + group, most);
    }
}

static lk_interval range(const double *values, size_t count) {
    enum { CHAINS = 4 };
    lk_interval found = {INFINITY, -INFINITY};
    size_t i = 0;
    if (count >= 4 * CHAINS * WIDE_LANES) {
        vd low[CHAINS], high[CHAINS];
        UNROLL for (int c = 0; c < CHAINS; c++) high[c] = -(low[c] = d_splat(INFINITY));
        ROLLED for (; i + CHAINS * WIDE_LANES <= count; i += CHAINS * WIDE_LANES) {
            UNROLL for (int c = 0; c < CHAINS; c++) {
                vd v = d_load(values + i + WIDE_LANES * c);
                low[c] = -d_max(-v, -low[c]);
                high[c] = d_max(v, high[c]);
            }
        }
        for (int at = 0; at < CHAINS * WIDE_LANES; at++) {
            found.low = lk_lesser(low[at / WIDE_LANES][at % WIDE_LANES], found.low);
            found.high = lk_greater(high[at / WIDE_LANES][at % WIDE_LANES], found.high);
        }
    }
    for (; i < count; i++)
        found = (lk_interval){lk_lesser(values[i], found.low), lk_greater(values[i], found.high)};
    return found;
}
