/* Drawing for samplers. */
#include "sampler/sampler.h"
#include "cpu/batch.h"
#include "cpu/check.h"
#include "cpu/cuts.h"
#include "cpu/race.h"
#include "cpu/report.h"
#include "cpu/stages.h"

typedef struct turn {
    const double *uniforms;
    int64_t *results;
    lk_report *reports;
} turn;

static lk_report *report_of(const turn *out, int64_t row) {
    return out->reports && out->reports[row].k != -1 ? &out->reports[row] : NULL;
}

static void mark(const lk_row *row, const void *arguments) {
    const turn *out = arguments;
    out->results[row->index] = -1;
    if (report_of(out, row->index)) lk_mark_report(report_of(out, row->index));
}

static lk_status check_results(lk_call *call, const void *out) {
    if (lk_check_pointer(call, call->samplers, "samplers")) return LK_BAD_ARGUMENT;
    return lk_check_pointer(call, ((const turn *)out)->results, "the output");
}

static lk_status prepare(lk_call *call, const void *arguments) {
    const turn *out = arguments;
    if (check_results(call, out)) return LK_BAD_ARGUMENT;
    for (int64_t row = 0; row < call->rows.count; row++) {
        if ((out->uniforms && lk_check_uniform(call, row, out->uniforms[row])) ||
            (report_of(out, row) && lk_check_report(call, report_of(out, row))))
            return LK_BAD_ARGUMENT;
        lk_status status = lk_sampler_reserve(call->samplers[row], 1);
        if (status == LK_BAD_ARGUMENT)
            return lk_refuse(call, row, "the history is full: it holds %d tokens", LK_MAX_HISTORY);
        if (status != LK_OK) return status;
    }
    return LK_OK;
}

/* Mirostat's cut, or adaptive-p's new logits. Returns the pool that they judge the winner by. */
static lk_pool steer(lk_pool *pool, double *total) {
    const lk_sampler *sampler = pool->row->sampler;
    const lk_sampler_config *config = &sampler->plan->config;
    double control = lk_sampler_control(sampler);
    if (config->mirostat == 1) lk_cut_mirostat_1(pool, control);
    if (config->mirostat == 2) lk_cut_epsilon(pool, exp2(-control), 1);
    if (!config->mirostat) lk_pool_list(pool);
    *total = lk_pool_mass(pool).total;
    lk_pool before = *pool;
    if (!config->mirostat)
        lk_favour_probability(pool, *total,
                              lk_lesser(lk_greater(2 * config->adaptive_target - control, 0), 1));
    return before;
}

static double next_control(const lk_pool *before, double total, lk_token winner) {
    const lk_row *row = before->row;
    const lk_sampler_config *config = &row->sampler->plan->config;
    double control = lk_sampler_control(row->sampler);
    size_t place = 0;
    while (!config->mirostat && row->scratch.ids[place] != winner.id) place++;
    double y = config->mirostat ? winner.y : row->scratch.saved_y[place];
    double logprob = lk_log_weight(y, before->best, before->temperature) - log(total);
    if (config->mirostat)
        return control - config->mirostat_eta * (-logprob * LK_LOG2E - config->mirostat_tau);
    return config->adaptive_decay * control + (1 - config->adaptive_decay) * exp(logprob);
}

static lk_status sample_row(lk_row *row, const void *arguments) {
    const turn *out = arguments;
    lk_sampler *sampler = row->sampler;
    lk_report *report = report_of(out, row->index);
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_pool pool = lk_pool_of(row), before = pool;
    lk_apply_cuts(&pool);
    double total = 0;
    if (sampler->plan->has_control && !lk_pool_is_empty(&pool)) before = steer(&pool, &total);
    if (report && !lk_pool_is_whole(&pool)) lk_pool_list(&pool);

    lk_noise noise = lk_sampler_noise(sampler, LK_USE_TOKEN);
    lk_token winner =
        out->uniforms ? lk_pool_quantile(pool, out->uniforms[row->index]) : lk_race(pool, &noise);
    if (winner.id < 0) return LK_ROW_CHANGED;
    double control = sampler->plan->has_control ? next_control(&before, total, winner) : 0;
    if (report && !lk_write_report(&pool, winner, report)) return LK_ROW_CHANGED;
    lk_sampler_record(sampler, (uint32_t)winner.id, control);
    out->results[row->index] = winner.id;
    return LK_OK;
}

static lk_status count_row(lk_row *row, const void *out) {
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_pool pool = lk_pool_of(row);
    lk_apply_leading_cuts(&pool);
    lk_pool_list(&pool);
    ((const turn *)out)->results[row->index] = (int64_t)pool.count;
    return pool.count ? LK_OK : LK_ROW_CHANGED;
}

lk_status lk_sampler_sample(lk_call *call, const double *uniforms, int64_t *tokens,
                            lk_report *reports) {
    static const lk_kernel kernel = {prepare, sample_row, mark};
    return lk_run(call, &kernel, &(turn){uniforms, tokens, reports});
}

lk_status lk_sampler_count_leaders(lk_call *call, int64_t *counts) {
    static const lk_kernel kernel = {check_results, count_row, mark};
    return lk_run(call, &kernel, &(turn){NULL, counts, NULL});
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
    strcpy(sampler->error, status == LK_NO_MEMORY ? "out of memory" : call.error);
    return status;
}

const char *lk_sampler_error(const lk_sampler *sampler) { return sampler ? sampler->error : ""; }
