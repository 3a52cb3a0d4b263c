/* Drawing for samplers. */
#include "sampler/sampler.h"
#include "cpu/batch.h"
#include "cpu/check.h"
#include "cpu/cuts.h"
#include "cpu/race.h"
#include "cpu/report.h"
#include "cpu/turn.h"

typedef struct draws {
    const double *uniforms;
    int64_t *results;
    lk_report *reports;
} draws;

static lk_report *report_of(const draws *out, int64_t row) {
    return out->reports && out->reports[row].k != -1 ? &out->reports[row] : NULL;
}

static void mark(const lk_row *row, const void *arguments) {
    const draws *out = arguments;
    out->results[row->index] = -1;
    if (report_of(out, row->index)) lk_mark_report(report_of(out, row->index));
}

static lk_status check_results(lk_call *call, const void *out) {
    if (lk_check_pointer(call, call->samplers, "samplers")) return LK_BAD_ARGUMENT;
    return lk_check_pointer(call, ((const draws *)out)->results, "the output");
}

static lk_status prepare(lk_call *call, const void *arguments) {
    const draws *out = arguments;
    if (check_results(call, out)) return LK_BAD_ARGUMENT;
    for (int64_t row = 0; row < call->rows.count; row++) {
        if ((out->uniforms && lk_check_uniform(call, row, out->uniforms[row])) ||
            (report_of(out, row) && lk_check_report(call, report_of(out, row))))
            return LK_BAD_ARGUMENT;
        lk_status status = lk_check_room(call, row, 1);
        if (status != LK_OK) return status;
    }
    return LK_OK;
}

static lk_status sample_row(lk_row *row, const void *arguments) {
    const draws *out = arguments;
    lk_report *report = report_of(out, row->index);
    lk_turn turn;
    lk_status status = lk_begin_turn(row, &turn);
    if (status != LK_OK) return status;
    if (report && !lk_pool_is_whole(&turn.pool)) lk_pool_list(&turn.pool);

    lk_noise noise = lk_sampler_noise(row->sampler, LK_USE_TOKEN);
    lk_token winner = out->uniforms ? lk_pool_quantile(turn.pool, out->uniforms[row->index])
                                    : lk_race(turn.pool, &noise);
    if (winner.id < 0) return LK_ROW_CHANGED;
    double control = lk_control_after(&turn, winner);
    if (report && !lk_write_report(&turn.pool, winner, report)) return LK_ROW_CHANGED;
    lk_sampler_record(row->sampler, (uint32_t)winner.id, control);
    out->results[row->index] = winner.id;
    return LK_OK;
}

static lk_status count_row(lk_row *row, const void *out) {
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_pool pool = lk_pool_of(row);
    lk_apply_leading_cuts(&pool);
    lk_pool_list(&pool);
    ((const draws *)out)->results[row->index] = (int64_t)pool.count;
    return pool.count ? LK_OK : LK_ROW_CHANGED;
}

lk_status lk_sampler_sample(lk_call *call, const double *uniforms, int64_t *tokens,
                            lk_report *reports) {
    static const lk_kernel kernel = {prepare, sample_row, mark};
    return lk_run(call, &kernel, &(draws){uniforms, tokens, reports});
}

lk_status lk_sampler_count_leaders(lk_call *call, int64_t *counts) {
    static const lk_kernel kernel = {check_results, count_row, mark};
    return lk_run(call, &kernel, &(draws){NULL, counts, NULL});
}

lk_status lk_sampler_next(lk_sampler *sampler, const float *logits, int64_t width, int64_t *token) {
    if (!sampler) return LK_BAD_ARGUMENT;
    if (token) *token = -1;
    lk_buffer buffer = lk_float_buffer(logits, width);
    lk_call call = lk_call_on(&buffer, 1, width);
    size_t size = lk_scratch_size(&call.rows);
    if (size > sampler->scratch_size) {
        free(sampler->scratch);
        sampler->scratch = malloc(size);
        sampler->scratch_size = sampler->scratch ? size : 0;
    }
    call.samplers = &sampler;
    call.scratch = sampler->scratch;
    call.scratch_size = sampler->scratch_size;
    lk_status status =
        size > call.scratch_size ? LK_NO_MEMORY : lk_sampler_sample(&call, NULL, token, NULL);
    strcpy(sampler->error, status == LK_NO_MEMORY ? LK_NO_MEMORY_ERROR : call.error);
    return status;
}

const char *lk_sampler_error(const lk_sampler *sampler) { return sampler ? sampler->error : ""; }
