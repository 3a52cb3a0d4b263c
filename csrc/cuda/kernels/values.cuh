/* The exact y of any row's tokens, and their order. */
#pragma once

#include "row.cuh"

DEVICE int first_own_id(int block) { return first_own_id(row.begin, block); }

DEVICE bool is_in_row(int id) { return id >= row.begin && id < row.end; }

DEVICE double read_item(const RowView &view, int id) {
    if (view.dtype != LK_FLOAT64) return read_token(view, id);
    bool inside = id >= view.begin && id < view.end;
    return inside ? read_input<double>(view.items + id * view.stride) : -INFINITY;
}

DEVICE const lk_source &source_at(int i) {
    return i ? unpack<lk_source>(job.sources)[i] : job.source;
}

DEVICE double ban_in(const lk_source &source) {
    return row.cap > 0 ? lk_lowest_finite(source.dtype) : -INFINITY;
}

NOINLINE double capped(double x) { return lk_capped(x, row.cap); }

NOINLINE double x_at(int id) {
    Merged merged;
    for (int i = 0; i < job.source_count; i++) {
        const lk_source &source = source_at(i);
        merged.add(read_item(view_of(source, row.index), id), source.weight, ban_in(source));
    }
    return merged.x();
}

NOINLINE bool capped_tie_goes_to(int a, int b) {
    double a_x = is_in_row(a) ? x_at(a) : row.limit_x, b_x = is_in_row(b) ? x_at(b) : row.limit_x;
    return a_x != b_x ? a_x > b_x : a < b;
}

DEVICE bool ranks_before(Token a, Token b) {
    if (a.y != b.y) return a.y > b.y;
    bool both_real = (unsigned)a.id < LK_MAX_VOCABULARY && (unsigned)b.id < LK_MAX_VOCABULARY;
    return both_real && row.cap > 0 ? capped_tie_goes_to(a.id, b.id)
                                    : (unsigned)a.id < (unsigned)b.id;
}

/* Whether a token is finite, and no later than the bound. */
DEVICE bool is_within(Token token, Token last) {
    if (token.y != last.y || token.y == -INFINITY) return token.y > last.y;
    return token.id == last.id ? !last.open : ranks_before(token, last);
}

/* A bit for each of the `COUNT` tokens from `id`, which share a byte of a bitmask. */
template <int COUNT> DEVICE uint32_t allowed_bits(int id) {
    uint32_t bits = (1 << COUNT) - 1;
#pragma unroll
    for (const Mask &mask : row.masks) {
        if (!mask.data) continue;
        if (mask.kind == LK_MASK_BITS) {
            bits &= id >> 5 < mask.length ? mask.data[id >> 3] >> (id & 7) : 0;
            continue;
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (id + i >= mask.length || !mask.data[id + i]) bits &= ~(1u << i);
        }
    }
    return bits;
}

NOINLINE uint32_t allowed_own(int first) {
    return allowed_bits<4>(first) | allowed_bits<4>(first + 32) << 4;
}

/* Biased and penalised tokens are *sparse*: a bitmap says which, and their y are kept in a list. */
struct Sparse {
    unsigned long long *bits;
    double *y;
    int *starts; /* of each block's tokens in the list */
    uint32_t *counts;
};

DEVICE Sparse sparse() {
    unsigned long long *bits = (unsigned long long *)(job.sparse + row.index * job.sparse_stride);
    double *y = (double *)(bits + job.slots);
    int *starts = (int *)(y + job.sparse_room);
    return {bits, y, starts, (uint32_t *)(starts + job.slots)};
}

/* -1 for a token that is not sparse. */
DEVICE int sparse_place(int id) {
    int block = id / LK_BLOCK - row.first_block;
    unsigned long long bits = sparse().bits[block], bit = 1ull << (id & 63);
    return bits & bit ? sparse().starts[block] + __popcll(bits & (bit - 1)) : -1;
}

NOINLINE bool is_plausible(int id) {
    double x = read_item(view_of(job.plausibility_source, row.index), id);
    return x > ban_in(job.plausibility_source) && capped(x) >= row.least_plausible;
}

/* From the x of a token that the masks allow, to its y before any bias or penalty. */
DEVICE double dense_y(double x, int id) {
    if (job.plausibility_tops && !is_plausible(id)) return -INFINITY;
    double y = row.cap > 0 ? capped(x) : x;
    return row.kept.y == -INFINITY || is_within({y, id, 0}, row.kept) ? y : -INFINITY;
}

NOINLINE double unadjusted_y_at(int id) {
    return row.masked && !allowed_bits<1>(id) ? -INFINITY : dense_y(x_at(id), id);
}

DEVICE double y_at(int id) {
    if (!is_in_row(id)) return -INFINITY;
    if (row.bare) return read_token(row.view, id);
    int place = row.has_sparse ? sparse_place(id) : -1;
    return place >= 0 ? sparse().y[place] : unadjusted_y_at(id);
}

/* Masked tokens and those outside the row come out as -inf. */
DEVICE void load_x(int first, double x[PER_LANE]) {
    Merged merged[PER_LANE];
#pragma unroll 1
    for (int m = 0; m < job.source_count; m++) {
        const lk_source &source = source_at(m);
        const RowView view = view_of(source, row.index);
        double weight = source.weight, ban = ban_in(source);
        if (source.dtype == LK_FLOAT64) {
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                merged[i].add(read_item(view, own_id(first, i)), weight, ban);
            continue;
        }
        float narrow[PER_LANE];
        load_own(view, first, narrow);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) merged[i].add(narrow[i], weight, ban);
    }
    uint32_t allowed = row.masked ? allowed_own(first) : 255;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) x[i] = allowed >> i & 1 ? merged[i].x() : -INFINITY;
}

NOINLINE void load_adjusted(int block, double *y) {
    int first = first_own_id(block);
    load_x(first, y);
    if (job.plausibility_tops || row.cap > 0 || row.kept.y > -INFINITY) {
#pragma unroll 1
        for (int i = 0; i < PER_LANE; i++) {
            if (y[i] != -INFINITY) y[i] = dense_y(y[i], own_id(first, i));
        }
    }
    if (!row.has_sparse || block >= row.blocks) return;
    unsigned long long bits = sparse().bits[block] >> (first & 63) & 0xf0000000full;
    for (; bits; bits &= bits - 1) {
        int offset = __ffsll((long long)bits) - 1;
        y[(offset & 3) + offset / 8] = sparse().y[sparse_place(first + offset)];
    }
}

/* This lane's y in a block. */
DEVICE void load_y(int block, double y[PER_LANE]) {
    int first = first_own_id(block);
    if (row.bare) {
        float x[PER_LANE];
        load_own(row.view, first, x);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) y[i] = x[i];
    } else {
        double adjusted[PER_LANE]; /* apart from y, which can then stay in registers */
        load_adjusted(block, adjusted);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) y[i] = adjusted[i];
    }
}
