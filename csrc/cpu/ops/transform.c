/* The operations that give whole rows. */
#include "cpu/cuts.h"
#include "cpu/step.h"
#include "cpu/write.h"
#include "ops.h"
#include "sampler/sampler.h"

static bool only_checking(const lk_output *out) { return !out->layout.data; }

lk_status lk_adjust_row(lk_row *row, const lk_request *request) {
    const lk_output *out = request->output;
    lk_row_open(row);
    return only_checking(out) ? lk_row_scan(row) : lk_write_values(row, lk_output_row_of(row, out));
}

lk_status lk_filter_row(lk_row *row, const lk_request *request) {
    const lk_output *out = request->output;
    lk_status status = lk_row_read(row);
    if (status != LK_OK || only_checking(out)) return status;
    lk_candidates candidates = lk_candidates_of(row);
    lk_apply_cuts(&candidates);
    return lk_write_candidates(row, &candidates, lk_output_row_of(row, out));
}

lk_status lk_log_softmax_row(lk_row *row, const lk_request *request) {
    const lk_output *out = request->output;
    lk_status status = lk_row_read_for_mass(row, row->settings->temperature, true);
    if (status == LK_OK && !only_checking(out))
        lk_write_logprobs(row, row->settings->temperature, 0, lk_output_row_of(row, out));
    return status;
}

lk_status lk_stages_row(lk_row *row, const lk_request *request) {
    lk_step step;
    lk_candidates *left = &step.candidates;
    const bool runs_all = request->stage_count > row->sampler->plan->stage_count;
    row->stage_limit = request->stage_count;
    lk_status status = runs_all ? lk_begin_step(row, NULL, &step) : lk_row_read(row);
    if (status != LK_OK) return status;
    if (!runs_all) {
        *left = lk_candidates_of(row);
        lk_apply_cuts(left);
    }
    lk_candidates_list(left);
    if (!left->count) return LK_ROW_CHANGED;
    const double log_total = log(lk_candidates_mass(left).total);
    const lk_output_row out = lk_output_row_of(row, request->output);
    lk_fill(row, out, row->begin, -INFINITY);
    for (size_t i = 0; i < left->count; i++) {
        const double z = lk_log_weight(row->scratch.y[i], left->best, left->temperature);
        lk_put(out.dtype, out.data, row->scratch.ids[i] - row->begin,
               lk_greater(z - log_total, -DBL_MAX));
    }
    return LK_OK;
}

static void add_logs(const lk_row *row, lk_output_row sums, lk_output_row terms) {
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
lk_status lk_merge_probs_row(lk_row *row, const lk_request *request) {
    const lk_output *out = request->output;
    lk_output_row sums = {row->scratch.saved_y, out->dtype},
                  terms = {row->scratch.weights, out->dtype};
    bool first = true;
    for (int64_t i = 0; i < row->rows->buffer_count; i++) {
        double weight = row->rows->buffers[i].weight;
        if (weight == 0) continue;
        lk_row_open_buffer(row, i);
        lk_status status = lk_row_scan_for_mass(row, row->settings->temperature, true);
        if (status != LK_OK) return status;
        if (only_checking(out)) continue;
        lk_write_logprobs(row, row->settings->temperature, log(weight), first ? sums : terms);
        if (!first) add_logs(row, sums, terms);
        first = false;
    }
    if (!first)
        memcpy(lk_output_row_of(row, out).data, sums.data,
               (size_t)(row->rows->width * lk_item_size(out->dtype)));
    return LK_OK;
}
