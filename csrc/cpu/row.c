#include "row.h"

void lk_row_bias(lk_row *row, const lk_bias *biases, size_t count) {
    for (size_t i = 0; i < count; i++) {
        double *y = lk_row_adjust(row, biases[i].id);
        if (y) *y = lk_biased(*y, biases[i].offset * row->unit);
    }
}

void lk_row_ban(lk_row *row, int64_t id) { lk_row_bias(row, &(lk_bias){id, -INFINITY}, 1); }

double lk_row_wide_x(const lk_row *row, int32_t id) {
    double x[LK_BLOCK];
    row->vector->exact_block(row, id >> 6, x);
    return x[id & 63];
}

double lk_row_y(const lk_row *row, int32_t id) {
    if (id < row->begin || id >= row->end) return -INFINITY;
    if (lk_row_is_dense(row, id)) return lk_capped(lk_row_x(row, id), row->cap);
    const double *y = lk_row_sparse_y(row, id);
    return y ? *y : -INFINITY;
}

lk_status lk_row_validate(lk_row *row, float top_key) {
    bool nan = isnan(top_key);
    double best = -INFINITY;
    for (size_t i = 0; i < row->sparse_count; i++) {
        nan |= isnan(row->scratch.sparse_y[i]);
        best = lk_greater(row->scratch.sparse_y[i], best);
    }
    row->top_key = top_key;
    row->best = best;
    if (nan) return LK_ROW_NAN;
    if (top_key == INFINITY || best == INFINITY) return LK_ROW_INFINITE;
    return top_key >= row->least_key || best > -INFINITY ? LK_OK : LK_ROW_EMPTY;
}

lk_status lk_row_scan(lk_row *row) { return lk_row_finish_scan(row, row->vector->scan(row)); }

lk_status lk_row_finish_scan(lk_row *row, float top_key) {
    lk_status status = lk_row_validate(row, top_key);
    row->scanned_temperature = 0;
    if (status != LK_OK || row->top_key < row->least_key) return status;
    double dense = row->exact_keys ? lk_capped(row->top_key, row->cap) : lk_row_best(row).y;
    row->best = lk_greater(dense, row->best);
    return isfinite(row->best) ? LK_OK : LK_ROW_CHANGED;
}

int32_t lk_row_bad_token(const lk_row *row, lk_status status) {
    if (status != LK_ROW_NAN && status != LK_ROW_INFINITE) return -1;
    for (int32_t id = row->begin; id < row->end; id++) {
        double y = lk_row_y(row, id);
        if (status == LK_ROW_NAN ? isnan(y) : y == INFINITY) return id;
    }
    return -1;
}

void lk_row_values(const lk_row *row, const float *keys, const int32_t *ids, size_t count,
                   double *y) {
    if (row->exact_keys) {
        for (size_t i = 0; i < count; i++) y[i] = keys[i];
    } else {
        double x[LK_BLOCK];
        for (size_t i = 0; i < count; i++) {
            if (i == 0 || ids[i] >> 6 != ids[i - 1] >> 6)
                row->vector->exact_block(row, ids[i] >> 6, x);
            y[i] = x[ids[i] & 63];
        }
    }
    if (row->cap > 0)
        for (size_t i = 0; i < count; i++) y[i] = lk_capped(y[i], row->cap);
}

void lk_row_block_values(const lk_row *row, int32_t block, double y[LK_BLOCK]) {
    row->vector->dense_block(row, block, y);
    if (row->cap > 0)
        for (int i = 0; i < LK_BLOCK; i++) y[i] = lk_capped(y[i], row->cap);
}

/* Inverts the softcap and rounds down, with room for the rounding in tanh and atanh. */
static float key_under(const lk_row *row, double y) {
    double x = y;
    if (row->cap > 0) {
        double ratio = y / row->cap;
        ratio -= fabs(ratio) * 1e-14 + DBL_MIN;
        x = !(ratio > -1) ? -INFINITY : ratio >= 1 ? INFINITY : row->cap * atanh(ratio);
    }
    float key = (float)x;
    return lk_key_from_order(lk_key_order(key) - (key > x)); /* a branch would be a coin toss */
}

float lk_row_key_floor(const lk_row *row, double y) {
    float key = y > -INFINITY ? key_under(row, y) : -INFINITY;
    return key > row->least_key ? key : row->least_key;
}

float lk_row_key_above(const lk_row *row, double y) { return lk_next_key(-key_under(row, -y)); }

/* The first in rank among a list's finite tokens and `best`. */
static lk_token first_ranked(const lk_row *row, const double *y, const int32_t *ids, size_t count,
                             lk_token best) {
    for (size_t i = 0; i < count; i++) {
        lk_token token = {y[i], ids[i], (int32_t)i};
        if (y[i] >= best.y && y[i] > -INFINITY && lk_ranks_before(row, token, best)) best = token;
    }
    return best;
}

lk_token lk_row_best(const lk_row *row) {
    const lk_scratch *scratch = &row->scratch;
    lk_token best = {-INFINITY, -1, 0};
    if (row->top_key >= row->least_key) {
        size_t count = row->vector->collect(row, row->top_key, row->exact_keys ? 1 : SIZE_MAX);
        if (row->exact_keys && count > 1) count = 1; /* equal keys rank by id */
        lk_row_values(row, scratch->keys, scratch->ids, count, scratch->y);
        best = first_ranked(row, scratch->y, scratch->ids, count, best);
    }
    return first_ranked(row, scratch->sparse_y, scratch->sparse_ids, row->sparse_count, best);
}
