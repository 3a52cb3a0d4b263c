/* The exact y of any row's tokens, and their order. */
#pragma once

#include "marks.cuh"

DEVICE int first_own_id(int block) { return first_own_id(row.begin, block); }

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

/* Outside this range, float32 could underflow on the way. */
LK_INLINE bool is_moderate_cap(double cap) { return cap > 1e-4 && cap < 1e4; }

NOINLINE double x_at(int id) {
    if (row.single) {
        const double x = read_token(row.view, id);
        return x <= ban_in(job.source) ? -INFINITY : x;
    }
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

NOINLINE bool is_plausible(int id) {
    double x = read_item(view_of(job.plausibility_source, row.index), id);
    return x > ban_in(job.plausibility_source) && capped(x) >= row.least_plausible;
}

/* From a token's x to its y before any mask, bias or penalty. */
DEVICE double dense_y(double x, int id) {
    if (job.plausibility_tops && !is_plausible(id)) return -INFINITY;
    return row.cap > 0 ? capped(x) : x;
}

NOINLINE double adapted(double y) {
    const Adaptive &by = row.adaptive;
    if (y == -INFINITY) return y;
    return lk_adaptive_logit(exp(lk_log_weight(y, by.best, by.temperature)) * (1 / by.total),
                             by.aim);
}

NOINLINE double unadapted_y_at(int id) {
    const Marker marker;
    if (row.marked && !marker.allows(id)) return -INFINITY;
    if (row.sparse.count && marker.is_sparse(id)) return row.sparse.y[marker.place_of(id)];
    return dense_y(x_at(id), id);
}

NOINLINE double transformed(double x, int id) {
    return row.is_adapted ? adapted(dense_y(x, id)) : dense_y(x, id);
}

DEVICE double y_at(int id) {
    if (!is_in_row(id)) return -INFINITY;
    if (row.bare) return read_token(row.view, id);
    return row.is_adapted ? adapted(unadapted_y_at(id)) : unadapted_y_at(id);
}

NOINLINE double sparse_y_at(int id) { return y_at(id); }

/* A dense token is before a bound if its x is greater, or is equal and its id is less. */
struct DenseEdge {
    float x;
    int id;
    __device__ __forceinline__ bool has(float other_x, int other_id) const {
        return (other_x > x) | ((other_x == x) & (other_id < id));
    }
};

/* For a plain row. */
DEVICE DenseEdge plain_edge(double y, int id) {
    const float x = lk_narrow(y);
    return {x, x == y ? id : x > y ? INT_MAX : 0};
}

/* Tokens outside the row come out as -inf. */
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
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) x[i] = merged[i].x();
}

/* This lane's y in a block of any row. Sparse tokens are -inf unless they are wanted and listed. */
NOINLINE void load_y(int block, bool with_sparse, double *y) {
    const int first = first_own_id(block);
    float hidden[PER_LANE] = {};
    if (row.marked) hide_marked(row.marks[block], hidden);
    load_x(first, y);
    with_sparse &= row.sparse.count > 0;
    const bool is_transformed = job.plausibility_tops || row.cap > 0 || row.is_adapted;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        if (hidden[i])
            y[i] = with_sparse && Marker().is_sparse(own_id(first, i))
                       ? sparse_y_at(own_id(first, i))
                       : -INFINITY;
        else if (is_transformed && y[i] != -INFINITY)
            y[i] = transformed(y[i], own_id(first, i));
    }
}
