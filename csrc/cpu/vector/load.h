/* Reading a block of any row as keys or as float64. */
#pragma once

#include "cpu/row.h"
#include "cpu/simd/simd.h"

enum { VECTORS = LK_BLOCK / LANES, WIDE_VECTORS = 2 * VECTORS, ALL_LANES = (1 << LANES) - 1 };
/* The float64 vectors that are summed at once: more would not fit in AVX2's registers. */
enum { PIECE = 8 };

LK_INLINE bool is_whole(const lk_row *row, int32_t block) {
    return block * LK_BLOCK >= row->begin && (block + 1) * LK_BLOCK <= row->end;
}

LK_INLINE const char *block_start(const lk_row *row, const lk_member *member, int32_t block,
                                  int64_t stride) {
    return member->data + (block * LK_BLOCK - row->begin) * stride;
}

/* The hardware alone does not keep the loads fed from beyond L2. A prefetch never faults. */
LK_INLINE void prefetch_line(const char *item) {
    __builtin_prefetch((const void *)((uintptr_t)item + 2048));
}

LK_INLINE void prefetch_ahead(const char *items, lk_dtype dtype) {
    UNROLL for (int line = 0; line < 4; line++) if (line < lk_item_size(dtype))
        prefetch_line(items + 64 * line);
}

LK_INLINE vf load_floats(lk_dtype dtype, const char *items) {
    return dtype == LK_FLOAT32   ? v_load(items)
           : dtype == LK_FLOAT16 ? v_load_f16(items)
                                 : v_load_bf16(items);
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

LK_INLINE void load_wide(lk_dtype dtype, const char *items, vd x[PIECE]) {
    UNROLL for (int i = 0; i < PIECE; i++) {
        const char *halves = items + 2 * LANES * (i / 2);
        x[i] = dtype == LK_FLOAT64   ? d_load(items + 8 * WIDE_LANES * i)
               : dtype == LK_FLOAT32 ? d_load_f32(items + 4 * WIDE_LANES * i)
               : dtype == LK_FLOAT16 ? v_widen(v_load_f16(halves), i % 2)
                                     : v_widen(v_load_bf16(halves), i % 2);
    }
}

LK_INLINE void add_piece_as(lk_dtype dtype, const lk_member *member, int64_t column, bool first,
                            vd sum[PIECE]) {
    const char *items = member->data + column * lk_item_size(dtype);
    UNROLL for (int line = 0; line < PIECE * WIDE_LANES * lk_item_size(dtype); line += 64)
        prefetch_line(items + line);
    vd x[PIECE];
    load_wide(dtype, items, x);
    UNROLL for (int i = 0; i < PIECE; i++) {
        vd term = x[i] * member->weight;
        sum[i] = first ? term : dtype == LK_FLOAT64 ? sum[i] + term : d_add_aside(term, sum[i]);
    }
}

LK_INLINE void add_piece(const lk_member *member, int64_t column, bool first, vd sum[PIECE]) {
    if (__builtin_expect(member->dtype == LK_FLOAT32, 1))
        add_piece_as(LK_FLOAT32, member, column, first, sum);
    else if (member->dtype == LK_FLOAT64)
        add_piece_as(LK_FLOAT64, member, column, first, sum);
    else if (member->dtype == LK_FLOAT16)
        add_piece_as(LK_FLOAT16, member, column, first, sum);
    else
        add_piece_as(LK_BFLOAT16, member, column, first, sum);
}

/* The weighted sum in member order, with no care for infinities. */
LK_INLINE void sum_piece(const lk_member *members, int count, int64_t column, vd sum[PIECE]) {
    add_piece(members, column, true, sum);
    ROLLED for (int m = 1; m < count; m++) add_piece(members + m, column, false, sum);
}

/* Under a softcap, some finite values are bans. */
LK_INLINE bool can_sum_plainly(const lk_row *row, int32_t block) {
    return row->contiguous && row->cap == 0 && is_whole(row, block);
}

LK_INLINE bool is_lone_float64(const lk_row *row) {
    const lk_member *member = row->scratch.members;
    return row->member_count == 1 && member->dtype == LK_FLOAT64 && member->weight == 1;
}

/* 0 if the piece is finite and does not overflow, and else NaN, read in either width. */
LK_INLINE vd finite_probe(const vd x[PIECE]) {
    vd total = ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
    return total - total;
}

LK_INLINE bool is_finite(vf v) { return v_at_least(v_splat(FLT_MAX), v_abs(v)) == ALL_LANES; }

/* A ban in any member is a ban, and +inf stays +inf, whatever the sign of the weight. */
static __attribute__((noinline)) void sum_with_care(const lk_row *row, int32_t block,
                                                    double out[LK_BLOCK]) {
    vq banned[WIDE_VECTORS] = {{0}};
    vd sum[WIDE_VECTORS] = {{0}}, x[WIDE_VECTORS];
    ROLLED for (int m = 0; m < row->member_count; m++) {
        const lk_member *member = &row->scratch.members[m];
        double ban = row->cap > 0 ? lk_lowest_finite(member->dtype) : -INFINITY;
        char gathered[8 * LK_BLOCK];
        const char *items = block_items(row, member, block, gathered);
        for (int i = 0; i < WIDE_VECTORS; i += PIECE)
            load_wide(member->dtype, items + WIDE_LANES * i * lk_item_size(member->dtype), x + i);
        UNROLL for (int i = 0; i < WIDE_VECTORS; i++) {
            banned[i] |= (vq)(x[i] <= ban);
            sum[i] += d_select(x[i] == (double)INFINITY, x[i], x[i] * member->weight);
        }
    }
    UNROLL for (int i = 0; i < WIDE_VECTORS; i++)
        d_store(out + WIDE_LANES * i, d_select(banned[i], d_splat(-INFINITY), sum[i]));
}

static void exact_block(const lk_row *row, int32_t block, double out[LK_BLOCK]) {
    bool plain = can_sum_plainly(row, block);
    ROLLED for (int at = 0; plain && at < LK_BLOCK; at += PIECE * WIDE_LANES) {
        vd sum[PIECE];
        sum_piece(row->scratch.members, row->member_count, block * LK_BLOCK - row->begin + at, sum);
        UNROLL for (int i = 0; i < PIECE; i++) d_store(out + at + WIDE_LANES * i, sum[i]);
        plain = is_finite((vf)finite_probe(sum));
    }
    if (!plain) sum_with_care(row, block, out);
}

LK_INLINE void keep_dense(vf v[VECTORS], uint64_t bits) {
    if (bits == UINT64_MAX) return;
    UNROLL for (int i = 0; i < VECTORS; i++) v[i] = v_keep(v[i], (uint32_t)(bits >> LANES * i));
}

/* The same sum as keys, for up to `count` blocks. It stops before the first block that needs care,
 * and returns how many it stored. Converting sets the pace, so `maxima_only` narrows just one
 * vector a block, its lanewise maximum. */
LK_INLINE int32_t sum_blocks_as(const lk_row *row, int32_t first, int32_t count, bool maxima_only,
                                bool lone_float64, float *keys) {
    if (row->exact_keys || !can_sum_plainly(row, first)) return 0;
    if (count > row->end / LK_BLOCK - first) count = row->end / LK_BLOCK - first;
    const lk_member lone = {row->scratch.members->data, sizeof(double), LK_FLOAT64, 1};
    const lk_member *members = lone_float64 ? &lone : row->scratch.members;
    const int member_count = lone_float64 ? 1 : row->member_count;
    const uint64_t *live = row->live;
    int64_t column = first * LK_BLOCK - row->begin;
    ROLLED for (int32_t done = 0; done < count; done++, column += LK_BLOCK) {
        if (maxima_only && live && live[first + done] != UINT64_MAX) return done;
        vd sum[PIECE], most[2], probe;
        vf v[VECTORS], total;
        UNROLL for (int at = 0; at < WIDE_VECTORS; at += PIECE) {
            sum_piece(members, member_count, column + WIDE_LANES * at, sum);
            probe = at ? probe + finite_probe(sum) : finite_probe(sum);
            UNROLL for (int i = 0; i < PIECE; i++) {
                most[i % 2] = at + i < 2 ? sum[i] : d_max(most[i % 2], sum[i]);
                if (i % 2) continue;
                v[(at + i) / 2] = v_narrow(sum[i], sum[i + 1]);
                total = at + i ? total + v[(at + i) / 2] : v[0];
            }
        }
        if (maxima_only) {
            vf top = v_narrow(most[0], most[1]);
            if (!is_finite(top + (vf)probe)) return done;
            v_store(keys + done * LANES, top);
        } else {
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
    return sum_blocks_as(row, first, count, false, false, keys);
}

LK_INLINE vd saturate(vd x) {
    vd magnitude = d_abs(x);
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
