#include "row.h"

#include "penalties.h"
#include "rank.h"
#include "sampler/sampler.h"
#include "vector/vector.h"

/* Leaves only the tokens that the mask allows, if there is one. */
static void apply_mask(lk_row *row, const lk_mask *mask) {
    if (mask->kind == LK_MASK_NONE) return;
    const char *start = lk_row_start(&mask->layout, row->index);
    uint64_t *live = row->scratch.live, *bits = row->live ? (uint64_t *)row->scratch.spare : live;
    size_t size = (size_t)row->blocks * sizeof *bits, length = (size_t)mask->length;
    memset(bits, 0, size);
    /* Two little-endian words are a block's 64 bits as they lie. */
    _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "logitkit is little-endian");
    if (mask->kind == LK_MASK_BITS)
        memcpy(bits, start, 4 * length < size ? 4 * length : size);
    else
        row->vector->pack_mask((const uint8_t *)start, length < 8 * size ? length : 8 * size, bits);
    for (int32_t block = 0; row->live && block < row->blocks; block++) live[block] &= bits[block];
    row->live = live;
}

void lk_row_bias(lk_row *row, const lk_bias *biases, size_t count) {
    for (size_t i = 0; i < count; i++) {
        double *y = lk_row_adjust(row, biases[i].id);
        if (y) *y = lk_biased(*y, biases[i].offset * row->unit);
    }
}

void lk_row_ban(lk_row *row, int64_t id) { lk_row_bias(row, &(lk_bias){id, -INFINITY}, 1); }

static void add_member(lk_row *row, const lk_buffer *buffer, double weight) {
    row->scratch.members[row->member_count++] = (lk_member){
        lk_row_start(&buffer->layout, row->index), buffer->token_stride, buffer->dtype, weight};
}

static void open_members(lk_row *row) {
    const lk_rows *rows = row->rows;
    const lk_member *first = row->scratch.members;
    row->exact_keys = row->member_count == 1 && first->weight == 1 && first->dtype != LK_FLOAT64;
    row->contiguous = true;
    for (int m = 0; m < row->member_count; m++)
        row->contiguous &= first[m].stride == lk_item_size(first[m].dtype);
    row->access = row->exact_keys && row->contiguous ? first->dtype : LK_STAGED;

    int64_t end = lk_end_of_tokens(rows, row->settings, rows->first_id + rows->width);
    row->begin = (int32_t)rows->first_id;
    row->end = end > row->begin ? (int32_t)end : row->begin;
    row->blocks = (row->end + LK_BLOCK - 1) / LK_BLOCK;

    row->cap = row->adjusted ? 0 : row->settings->softcap;
    row->least_key = row->cap > 0 && row->exact_keys
                         ? lk_next_key((float)lk_lowest_finite(first->dtype))
                         : -FLT_MAX;
    row->live = NULL;
    row->sparse_count = 0;
    row->zero = 0;
    row->unit = 1;
}

void lk_row_apply_adjustments(lk_row *row) {
    const lk_rows *rows = row->rows;
    bool use_sampler = row->sampler && !row->adjusted;
    apply_mask(row, &rows->mask);
    if (use_sampler) apply_mask(row, &row->sampler->plan->config.mask);
    int64_t from = rows->bias_starts ? rows->bias_starts[row->index] : 0;
    int64_t to = rows->bias_starts ? rows->bias_starts[row->index + 1] : rows->bias_count;
    if (to > from) lk_row_bias(row, rows->biases + from, (size_t)(to - from));
    if (use_sampler) lk_apply_history(row);
}

static void open_alone(lk_row *row, int64_t buffer) {
    row->member_count = 0;
    add_member(row, &row->rows->buffers[buffer], 1);
    open_members(row);
}

void lk_row_keep_only(lk_row *row, const int32_t *ids, size_t count) {
    uint64_t *live = memset(row->scratch.live, 0, (size_t)row->blocks * sizeof *live);
    for (size_t i = 0; i < count; i++) live[ids[i] >> 6] |= (uint64_t)1 << (ids[i] & 63);
    row->live = live;
}

/* False if the first buffer is a bad row. It is then left open alone, for the scan to refuse. */
static bool open_plausible(lk_row *row) {
    lk_pool plausible = {0};
    if (row->rows->plausibility > 0) {
        open_alone(row, 0);
        if (lk_row_scan(row) != LK_OK) return false;
        plausible = lk_pool_of(row);
        lk_pool_floor(&plausible, lk_least_with_weight(row->rows->plausibility, row->best, 1));
        lk_pool_list(&plausible);
    }
    row->member_count = 0;
    for (int64_t i = 0; i < row->rows->buffer_count; i++) {
        const lk_buffer *buffer = &row->rows->buffers[i];
        if (buffer->weight != 0) add_member(row, buffer, buffer->weight);
    }
    open_members(row);
    if (plausible.listed) lk_row_keep_only(row, row->scratch.ids, plausible.count);
    return true;
}

void lk_row_open_unadjusted(lk_row *row) { open_plausible(row); }

void lk_row_open(lk_row *row) {
    if (open_plausible(row)) lk_row_apply_adjustments(row);
}

void lk_row_open_buffer(lk_row *row, int64_t buffer) {
    open_alone(row, buffer);
    lk_row_apply_adjustments(row);
}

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

lk_status lk_row_judge(lk_row *row, float top_key) {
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

lk_status lk_row_scan(lk_row *row) {
    lk_status status = lk_row_judge(row, row->vector->scan(row));
    if (status != LK_OK || row->top_key < row->least_key) return status;
    double dense = row->exact_keys ? lk_capped(row->top_key, row->cap) : lk_row_best(row).y;
    row->best = lk_greater(dense, row->best);
    return isfinite(row->best) ? LK_OK : LK_ROW_CHANGED;
}

int32_t lk_row_culprit(const lk_row *row, lk_status status) {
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

lk_token lk_row_best(const lk_row *row) {
    const lk_scratch *scratch = &row->scratch;
    lk_token best = {-INFINITY, -1, 0};
    if (row->top_key >= row->least_key) {
        size_t count = row->vector->collect(row, row->top_key, row->exact_keys ? 1 : SIZE_MAX);
        if (row->exact_keys && count > 1) count = 1; /* equal keys rank by id */
        lk_row_values(row, scratch->keys, scratch->ids, count, scratch->y);
        best = lk_first_ranked(row, scratch->y, scratch->ids, count, best);
    }
    return lk_first_ranked(row, scratch->sparse_y, scratch->sparse_ids, row->sparse_count, best);
}
