#include "open.h"

#include "penalties.h"
#include "sampler/sampler.h"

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
    lk_candidates plausible = {0};
    if (row->rows->plausibility > 0) {
        open_alone(row, 0);
        if (lk_row_scan(row) != LK_OK) return false;
        plausible = lk_candidates_of(row);
        lk_candidates_floor(&plausible,
                            lk_least_with_weight(row->rows->plausibility, row->best, 1));
        lk_candidates_list(&plausible);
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
