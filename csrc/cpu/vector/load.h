/* Reading a block of any row as keys or as float64. */
#pragma once

#include "cpu/simd/simd.h"
#include "vector.h"

enum { VECTORS = LK_BLOCK / LANES, WIDE_VECTORS = 2 * VECTORS, ALL_LANES = (1 << LANES) - 1 };

LK_INLINE bool is_whole(const lk_row *row, int32_t block) {
    return block * LK_BLOCK >= row->begin && (block + 1) * LK_BLOCK <= row->end;
}

LK_INLINE const char *block_start(const lk_row *row, const lk_member *member, int32_t block,
                                  int64_t stride) {
    return member->data + (block * LK_BLOCK - row->begin) * stride;
}

/* The hardware alone does not keep the loads fed from beyond L2. A prefetch never faults. */
LK_INLINE void prefetch_ahead(const char *items, lk_dtype dtype) {
    UNROLL for (int line = 0; line < 4; line++) if (line < lk_item_size(dtype))
        __builtin_prefetch((const void *)((uintptr_t)items + 2048 + 64 * (size_t)line));
}

LK_INLINE void load_items(lk_dtype dtype, const char *items, vf v[VECTORS]) {
    if (dtype == LK_FLOAT32) {
        UNROLL for (int i = 0; i < VECTORS; i++) v[i] = v_load(items + 4 * LANES * i);
    } else if (dtype == LK_FLOAT16) {
        UNROLL for (int i = 0; i < VECTORS; i++) v[i] = v_load_f16(items + 2 * LANES * i);
    } else {
        UNROLL for (int i = 0; i < VECTORS; i++) v[i] = v_load_bf16(items + 2 * LANES * i);
    }
}

/* Gathers a strided or partial block. Places outside the row hold 0. */
static __attribute__((noinline)) void gather_items(const lk_row *row, const lk_member *member,
                                                   int32_t block, char *to) {
    int32_t first = block * LK_BLOCK;
    int32_t begin = first > row->begin ? first : row->begin;
    int32_t count = (first + LK_BLOCK < row->end ? first + LK_BLOCK : row->end) - begin;
    int64_t size = lk_item_size(member->dtype), stride = member->stride;
    if (count < LK_BLOCK) memset(to, 0, (size_t)(LK_BLOCK * size));
    if (count <= 0) return;
    const char *from = member->data + (begin - row->begin) * stride;
    to += (begin - first) * size;
    if (stride == size)
        memcpy(to, from, (size_t)(count * size));
    else if (size == 4)
        for (int32_t i = 0; i < count; i++) memcpy(to + 4 * i, from + i * stride, 4);
    else if (size == 2)
        for (int32_t i = 0; i < count; i++) memcpy(to + 2 * i, from + i * stride, 2);
    else
        for (int32_t i = 0; i < count; i++) memcpy(to + 8 * i, from + i * stride, 8);
}

LK_INLINE const char *block_items(const lk_row *row, const lk_member *member, int32_t block,
                                  char gathered[8 * LK_BLOCK]) {
    if (is_whole(row, block) && member->stride == lk_item_size(member->dtype))
        return block_start(row, member, block, member->stride);
    gather_items(row, member, block, gathered);
    return gathered;
}

LK_INLINE void load_wide(lk_dtype dtype, const char *items, vd x[WIDE_VECTORS]) {
    if (dtype == LK_FLOAT64) {
        UNROLL for (int i = 0; i < WIDE_VECTORS; i++) x[i] = d_load(items + 8 * WIDE_LANES * i);
    } else if (dtype == LK_FLOAT32) {
        UNROLL for (int i = 0; i < WIDE_VECTORS; i++) x[i] = d_load_f32(items + 4 * WIDE_LANES * i);
    } else {
        vf v[VECTORS];
        load_items(dtype, items, v);
        UNROLL for (int i = 0; i < WIDE_VECTORS; i++) x[i] = v_widen(v[i / 2], i % 2);
    }
}

/* The weighted sum in member order. A ban in any member is a ban, and +inf stays +inf, whatever the
 * sign of the weight. */
static void exact_block(const lk_row *row, int32_t block, double out[LK_BLOCK]) {
    vd sum[WIDE_VECTORS], x[WIDE_VECTORS];
    vq banned[WIDE_VECTORS];
    UNROLL for (int i = 0; i < WIDE_VECTORS; i++) banned[i] = (vq)(sum[i] = d_splat(0));
    ROLLED for (int m = 0; m < row->member_count; m++) {
        const lk_member *member = &row->scratch.members[m];
        double ban = row->cap > 0 ? lk_lowest_finite(member->dtype) : -INFINITY;
        char gathered[8 * LK_BLOCK];
        load_wide(member->dtype, block_items(row, member, block, gathered), x);
        UNROLL for (int i = 0; i < WIDE_VECTORS; i++) {
            banned[i] |= (vq)(x[i] <= ban);
            sum[i] += d_select(x[i] == (double)INFINITY, x[i], x[i] * member->weight);
        }
    }
    UNROLL for (int i = 0; i < WIDE_VECTORS; i++)
        d_store(out + WIDE_LANES * i, d_select(banned[i], d_splat(-INFINITY), sum[i]));
}

LK_INLINE void keep_dense(vf v[VECTORS], uint64_t bits) {
    if (bits == UINT64_MAX) return;
    UNROLL for (int i = 0; i < VECTORS; i++) v[i] = v_keep(v[i], (uint32_t)(bits >> LANES * i));
}

LK_INLINE void load_weighted(const lk_member *member, int64_t column, vd terms[WIDE_VECTORS]) {
    const char *items = member->data + column * member->stride;
    prefetch_ahead(items, LK_FLOAT32);
    if (__builtin_expect(member->dtype == LK_FLOAT32, 1))
        load_wide(LK_FLOAT32, items, terms);
    else
        load_wide(member->dtype, items, terms);
    UNROLL for (int i = 0; i < WIDE_VECTORS; i++) terms[i] *= member->weight;
}

LK_INLINE bool is_finite(vf v) { return v_at_least(v_splat(FLT_MAX), v_abs(v)) == ALL_LANES; }

/* The same sum as keys, for up to `count` blocks, with no care for infinities: it stops before the
 * first block where they matter, or that is partial. Returns how many it stored. Converting sets
 * the pace, so `maxima_only` narrows just one vector a block, its lanewise maximum. */
LK_INLINE int32_t sum_blocks_as(const lk_row *row, int32_t first, int32_t count, bool maxima_only,
                                float *keys) {
    if (row->exact_keys || !row->contiguous || row->cap > 0 || !is_whole(row, first)) return 0;
    if (count > row->end / LK_BLOCK - first) count = row->end / LK_BLOCK - first;
    const lk_member *members = row->scratch.members, *end = members + row->member_count;
    const uint64_t *live = row->live;
    int64_t column = first * LK_BLOCK - row->begin;
    ROLLED for (int32_t done = 0; done < count; done++, column += LK_BLOCK) {
        vd sum[WIDE_VECTORS], terms[WIDE_VECTORS];
        load_weighted(members, column, sum);
        ROLLED for (const lk_member *member = members + 1; member < end; member++) {
            load_weighted(member, column, terms);
            UNROLL for (int i = 0; i < WIDE_VECTORS; i++) sum[i] = d_add_aside(terms[i], sum[i]);
        }
        if (maxima_only) {
            vd most[] = {sum[0], sum[1]}, total[] = {sum[0], sum[1]};
            UNROLL for (int i = 2; i < WIDE_VECTORS; i++) {
                most[i % 2] = d_max(most[i % 2], sum[i]);
                total[i % 2] += sum[i];
            }
            vd all = total[0] + total[1];
            vf v = v_narrow(most[0], most[1]);
            if (!is_finite(v + (vf)(all - all)))
                return done; /* all - all is 0, or NaN in both widths */
            v_store(keys + done * LANES, v);
        } else {
            vf v[VECTORS];
            UNROLL for (int i = 0; i < VECTORS; i++) v[i] = v_narrow(sum[2 * i], sum[2 * i + 1]);
            vf total = v[0];
            UNROLL for (int i = 1; i < VECTORS; i++) total += v[i];
            if (!is_finite(total)) return done;
            if (live) keep_dense(v, live[first + done]);
            UNROLL for (int i = 0; i < VECTORS; i++)
                v_store(keys + done * LK_BLOCK + LANES * i, v[i]);
        }
    }
    return count;
}

static __attribute__((noinline)) int32_t sum_blocks(const lk_row *row, int32_t first, int32_t count,
                                                    float *keys) {
    return sum_blocks_as(row, first, count, false, keys);
}

LK_INLINE vd saturate(vd x) {
    vd magnitude = (vd)((vq)x & (uint64_t)INT64_MAX);
    vd limit = (vd)(((vq)x ^ (vq)magnitude) | (vq)d_splat(FLT_MAX));
    return d_select((vq)(magnitude > (double)FLT_MAX) & (vq)(magnitude <= DBL_MAX), limit, x);
}

static __attribute__((noinline)) void stage_keys(const lk_row *row, int32_t block, vf *keys) {
    if (sum_blocks(row, block, 1, (float *)keys)) return;
    vf v[VECTORS];
    if (row->exact_keys) {
        char gathered[8 * LK_BLOCK];
        const lk_member *member = row->scratch.members;
        load_items(member->dtype, block_items(row, member, block, gathered), v);
    } else {
        double x[LK_BLOCK];
        exact_block(row, block, x);
        UNROLL for (int i = 0; i < VECTORS; i++) v[i] =
            v_narrow(saturate(d_load(x + LANES * i)), saturate(d_load(x + LANES * i + WIDE_LANES)));
    }
    keep_dense(v, lk_row_dense_bits(row, block));
    UNROLL for (int i = 0; i < VECTORS; i++) keys[i] = v[i];
}

/* What a loop needs of its row, held in registers: any store might otherwise have changed it. */
typedef struct reader {
    const lk_row *row;
    lk_dtype access;
    const char *items; /* of block `first` */
    int32_t first;
    uint32_t count; /* the blocks from `first` on that are read in place */
    const uint64_t *live;
} reader;

LK_INLINE reader reader_of(const lk_row *row) {
    int32_t first = (row->begin + LK_BLOCK - 1) / LK_BLOCK, end = row->end / LK_BLOCK;
    if (row->access == LK_STAGED || end <= first) return (reader){row, LK_STAGED, NULL, 0, 0, NULL};
    const lk_member *member = row->scratch.members;
    return (reader){row,
                    row->access,
                    block_start(row, member, first, member->stride),
                    first,
                    (uint32_t)(end - first),
                    row->live};
}

LK_INLINE bool is_in_place(reader from, int32_t block) {
    return __builtin_expect((uint32_t)(block - from.first) < from.count, 1);
}

LK_INLINE const char *items_in_place(reader from, int32_t block) {
    return from.items + (int64_t)(block - from.first) * LK_BLOCK * lk_item_size(from.access);
}

LK_INLINE void load_in_place(reader from, int32_t block, vf v[VECTORS]) {
    load_items(from.access, items_in_place(from, block), v);
    UNROLL for (int i = 0; i < VECTORS; i++) v_pin(v[i]);
    if (from.live) keep_dense(v, from.live[block]);
}

LK_INLINE void load_keys(reader from, int32_t block, vf v[VECTORS]) {
    if (is_in_place(from, block)) {
        load_in_place(from, block, v);
    } else {
        vf staged[VECTORS];
        stage_keys(from.row, block, staged);
        UNROLL for (int i = 0; i < VECTORS; i++) v[i] = staged[i];
    }
}

/* The lanewise maximum of a block. NaNs go on two records, or their latency would set the pace. */
LK_INLINE vf block_maximum(const vf v[VECTORS], v_nans nans[2]) {
    vf most = v[0];
    UNROLL for (int i = 0; i < VECTORS; i += 2) {
        nans[i / 2 % 2] = v_note_nan(nans[i / 2 % 2], v[i], v[i + 1]);
        most = i ? v_max(most, v_max(v[i], v[i + 1])) : v_max(v[0], v[1]);
    }
    return most;
}

static void dense_block(const lk_row *row, int32_t block, double x[LK_BLOCK]) {
    if (row->exact_keys && row->cap == 0) {
        vf v[VECTORS];
        load_keys(reader_of(row), block, v);
        UNROLL for (int i = 0; i < WIDE_VECTORS; i++)
            d_store(x + WIDE_LANES * i, v_widen(v[i / 2], i % 2));
        return;
    }
    exact_block(row, block, x);
    for (uint64_t out = ~lk_row_dense_bits(row, block); out; out &= out - 1)
        x[__builtin_ctzll(out)] = -INFINITY;
}

static void pack_mask(const uint8_t *bytes, size_t count, uint64_t *bits) {
    for (; count >= LK_BLOCK; count -= LK_BLOCK, bytes += LK_BLOCK) *bits++ = nonzero_bytes(bytes);
    if (count) {
        uint8_t tail[LK_BLOCK] = {0};
        *bits = nonzero_bytes(memcpy(tail, bytes, count));
    }
}
