/* The kernels that give whole rows. */
#include "cpu/batch.h"
#include "cpu/check.h"
#include "cpu/cuts.h"
#include "cpu/vector/vector.h"
#include "cpu/write.h"

static bool only_checking(const lk_output *out) { return !out->layout.data; }

static lk_line line_of(const lk_row *row, const lk_output *out) {
    return (lk_line){lk_row_start(&out->layout, row->index), out->dtype};
}

static void mark(const lk_row *row, const void *out) {
    if (!only_checking(out)) lk_fill(row, line_of(row, out), row->begin, NAN);
}

static lk_status check_warm_output(lk_call *call, const void *out) {
    return lk_check_warm(call) ? LK_BAD_ARGUMENT : lk_check_output(call, out);
}

static lk_status check_mixture(lk_call *call, const void *out) {
    return lk_check_mixture(call) ? LK_BAD_ARGUMENT : check_warm_output(call, out);
}

static lk_status adjust_row(lk_row *row, const void *out) {
    lk_row_open(row);
    return only_checking(out) ? lk_row_scan(row) : lk_write_values(row, line_of(row, out));
}

static lk_status filter_row(lk_row *row, const void *out) {
    lk_status status = lk_row_read(row);
    if (status != LK_OK || only_checking(out)) return status;
    lk_pool pool = lk_pool_of(row);
    lk_apply_cuts(&pool);
    return lk_write_pool(row, &pool, line_of(row, out));
}

static lk_status log_softmax_row(lk_row *row, const void *out) {
    lk_status status = lk_row_read(row);
    if (status == LK_OK && !only_checking(out))
        lk_write_logprobs(row, row->settings->temperature, 0, line_of(row, out));
    return status;
}

static void add_logs(const lk_row *row, lk_line sums, lk_line terms) {
    size_t count = (size_t)row->rows->width;
    if (sums.dtype == LK_FLOAT32) {
        row->vector->add_logs(sums.data, terms.data, count);
        return;
    }
    double *sum = sums.data;
    const double *term = terms.data;
    for (size_t i = 0; i < count; i++) {
        double high = lk_greater(sum[i], term[i]), low = lk_lesser(sum[i], term[i]);
        sum[i] = low > -INFINITY ? high + log1p(exp(low - high)) : high;
    }
}

/* Sums in the scratch, since the output may be a buffer that is still to be read. */
static lk_status merge_probs_row(lk_row *row, const void *arguments) {
    const lk_output *out = arguments;
    lk_line sums = {row->scratch.saved_y, out->dtype}, terms = {row->scratch.weights, out->dtype};
    bool first = true;
    for (int64_t i = 0; i < row->rows->buffer_count; i++) {
        double weight = row->rows->buffers[i].weight;
        if (weight == 0) continue;
        lk_row_open_buffer(row, i);
        lk_status status = lk_row_scan(row);
        if (status != LK_OK) return status;
        if (only_checking(out)) continue;
        lk_write_logprobs(row, row->settings->temperature, log(weight), first ? sums : terms);
        if (!first) add_logs(row, sums, terms);
        first = false;
    }
    if (!first)
        memcpy(line_of(row, out).data, sums.data,
               (size_t)(row->rows->width * lk_item_size(out->dtype)));
    return LK_OK;
}

lk_status lk_adjust(lk_call *call, const lk_output *out) {
    static const lk_kernel kernel = {lk_check_output, adjust_row, mark};
    return lk_run(call, &kernel, out);
}

lk_status lk_filter_logits(lk_call *call, const lk_output *out) {
    static const lk_kernel kernel = {lk_check_output, filter_row, mark};
    return lk_run(call, &kernel, out);
}

lk_status lk_log_softmax(lk_call *call, const lk_output *out) {
    static const lk_kernel kernel = {check_warm_output, log_softmax_row, mark};
    return lk_run(call, &kernel, out);
}

lk_status lk_merge_probs(lk_call *call, const lk_output *out) {
    static const lk_kernel kernel = {check_mixture, merge_probs_row, mark};
    return lk_run(call, &kernel, out);
}
