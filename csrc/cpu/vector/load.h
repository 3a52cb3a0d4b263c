/* Reading a block of any row as keys or as float64. */
#pragma once

#include "cpu/simd/simd.h"
#include "vector.h"

enum { VECTORS = LK_BLOCK / LANES, WIDE_VECTORS = 2 * VECTORS };

/* Calls `function` with the row's access as a constant, so that its loop holds no dispatch. */
#define FOR_ACCESS(row, function, ...)                                                             \
    ((row)->access == LK_FLOAT32    ? function(row, LK_FLOAT32, __VA_ARGS__)                       \
     : (row)->access == LK_FLOAT16  ? function(row, LK_FLOAT16, __VA_ARGS__)                       \
     : (row)->access == LK_BFLOAT16 ? function(row, LK_BFLOAT16, __VA_ARGS__)                      \
                                    : function(row, LK_STAGED, __VA_ARGS__))

LK_INLINE bool is_whole(const lk_row *row, int32_t block, int32_t blocks) {
    return block * LK_BLOCK >= row->begin && (block + blocks) * LK_BLOCK <= row->end;
}

LK_INLINE const char *block_start(const lk_row *row, const lk_member *member, int32_t block,
                                  int64_t stride) {
    return member->data + (block * LK_BLOCK - row->begin) * stride;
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
    if (is_whole(row, block, 1) && member->stride == lk_item_size(member->dtype))
        return block_start(row, member, block, member->stride);
    gather_items(row, member, block, gathered);
    return gathered;
}

LK_INLINE void load_wide(const lk_row *row, const lk_member *member, int32_t block,
                         vd x[WIDE_VECTORS]) {
    char gathered[8 * LK_BLOCK];
    const char *items = block_items(row, member, block, gathered);
    if (member->dtype == LK_FLOAT64) {
        UNROLL for (int i = 0; i < WIDE_VECTORS; i++) x[i] = d_load(items + 8 * WIDE_LANES * i);
    } else {
        vf v[VECTORS];
        load_items(member->dtype, items, v);
        UNROLL for (int i = 0; i < WIDE_VECTORS; i++) x[i] = v_widen(v[i / 2], i % 2);
    }
}

/* The weighted sum in member order. A ban in any member is a ban, and +inf stays +inf, whatever the
 * sign of the weight. */
static void exact_block(const lk_row *row, int32_t block, double out[LK_BLOCK]) {
    vd sum[WIDE_VECTORS] = {{0}}, x[WIDE_VECTORS];
    vq banned[WIDE_VECTORS] = {{0}};
    for (int m = 0; m < row->member_count; m++) {
        const lk_member *member = &row->scratch.members[m];
        double ban = row->cap > 0 ? lk_lowest_finite(member->dtype) : -INFINITY;
        load_wide(row, member, block, x);
        UNROLL for (int i = 0; i < WIDE_VECTORS; i++) {
            banned[i] |= (vq)(x[i] <= ban);
            sum[i] += d_select(x[i] == (double)INFINITY, x[i], x[i] * member->weight);
        }
    }
    UNROLL for (int i = 0; i < WIDE_VECTORS; i++)
        d_store(out + WIDE_LANES * i, d_select(banned[i], d_splat(-INFINITY), sum[i]));
}

/* The same sum with no care for infinities. False if that mattered. */
LK_INLINE bool sum_finite_block(const lk_row *row, int32_t block, vf v[VECTORS]) {
    vd sum[WIDE_VECTORS], x[WIDE_VECTORS];
    const lk_member *member = row->scratch.members, *end = member + row->member_count;
    load_wide(row, member, block, x);
    UNROLL for (int i = 0; i < WIDE_VECTORS; i++) sum[i] = x[i] * member->weight;
    while (++member < end) {
        load_wide(row, member, block, x);
        UNROLL for (int i = 0; i < WIDE_VECTORS; i++) sum[i] += x[i] * member->weight;
    }
    UNROLL for (int i = 0; i < VECTORS; i++) v[i] = v_narrow(sum[2 * i], sum[2 * i + 1]);
    vf total = v[0];
    UNROLL for (int i = 1; i < VECTORS; i++) total += v[i];
    return v_at_least(v_splat(FLT_MAX), v_abs(total)) == (1u << LANES) - 1;
}

LK_INLINE vd saturate(vd x) {
    vd magnitude = (vd)((vq)x & (uint64_t)INT64_MAX);
    vd limit = (vd)(((vq)x ^ (vq)magnitude) | (vq)d_splat(FLT_MAX));
    return d_select((vq)(magnitude > (double)FLT_MAX) & (vq)(magnitude <= DBL_MAX), limit, x);
}

LK_INLINE void keep_dense(vf v[VECTORS], uint64_t bits) {
    if (bits == UINT64_MAX) return;
    UNROLL for (int i = 0; i < VECTORS; i++) v[i] = v_keep(v[i], (uint32_t)(bits >> LANES * i));
}

static __attribute__((noinline)) void stage_keys(const lk_row *row, int32_t block, vf *keys) {
    vf v[VECTORS];
    if (row->exact_keys) {
        char gathered[8 * LK_BLOCK];
        const lk_member *member = row->scratch.members;
        load_items(member->dtype, block_items(row, member, block, gathered), v);
    } else if (row->cap > 0 || !sum_finite_block(row, block, v)) {
        double x[LK_BLOCK];
        exact_block(row, block, x);
        UNROLL for (int i = 0; i < VECTORS; i++) v[i] =
            v_narrow(saturate(d_load(x + LANES * i)), saturate(d_load(x + LANES * i + WIDE_LANES)));
    }
    keep_dense(v, lk_row_dense_bits(row, block));
    UNROLL for (int i = 0; i < VECTORS; i++) keys[i] = v[i];
}

LK_INLINE void load_keys(const lk_row *row, lk_dtype access, int32_t block, vf v[VECTORS]) {
    if (access != LK_STAGED && __builtin_expect(is_whole(row, block, 1), 1)) {
        load_items(access, block_start(row, row->scratch.members, block, lk_item_size(access)), v);
        if (row->live) keep_dense(v, row->live[block]);
    } else {
        vf staged[VECTORS];
        stage_keys(row, block, staged);
        UNROLL for (int i = 0; i < VECTORS; i++) v[i] = staged[i];
    }
}

/* The lanewise maximum of a block, which also goes on record if it holds a NaN. */
LK_INLINE vf block_maximum(const vf v[VECTORS], v_nans *nans) {
    vf most = v_max(v[0], v[1]);
    *nans = v_note_nan(*nans, v[0], v[1]);
    UNROLL for (int i = 2; i < VECTORS; i += 2) {
        *nans = v_note_nan(*nans, v[i], v[i + 1]);
        most = v_max(most, v_max(v[i], v[i + 1]));
    }
    return most;
}

static void pack_mask(const uint8_t *bytes, size_t count, uint64_t *bits) {
    for (; count >= LK_BLOCK; count -= LK_BLOCK, bytes += LK_BLOCK) *bits++ = nonzero_bytes(bytes);
    if (count) {
        uint8_t tail[LK_BLOCK] = {0};
        *bits = nonzero_bytes(memcpy(tail, bytes, count));
    }
}
