/* The operations that give one token, or one count, a row. */
#include "cpu/cuts.h"
#include "cpu/gumbel.h"
#include "cpu/report.h"
#include "cpu/step.h"
#include "ops.h"
#include "sampler/sampler.h"

static lk_status put_token(const lk_row *row, const lk_request *request, int32_t token) {
    request->results.tokens[row->index] = token;
    return token < 0 ? LK_ROW_CHANGED : LK_OK;
}

lk_status lk_sample_row(lk_row *row, const lk_request *request) {
    const lk_draw *draw = &request->draws[row->index];
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_candidates candidates = lk_candidates_of(row);
    lk_apply_cuts(&candidates);
    if (draw->use_uniform)
        return put_token(row, request, lk_candidates_quantile(candidates, draw->uniform).id);
    lk_noise noise = {draw->seed, draw->step, draw->sequence, LK_USE_TOKEN};
    return put_token(row, request, lk_gumbel_max(candidates, &noise).id);
}

lk_status lk_argmax_row(lk_row *row, const lk_request *request) {
    lk_status status = lk_row_read(row);
    return status != LK_OK ? status : put_token(row, request, lk_row_best(row).id);
}

lk_status lk_sampler_sample_row(lk_row *row, const lk_request *request) {
    lk_report *report = lk_wanted_report(request, row->index);
    lk_step step;
    lk_noise noise = lk_sampler_noise(row->sampler, LK_USE_TOKEN);
    lk_status status = lk_begin_step(row, report || request->uniforms ? NULL : &noise, &step);
    if (status != LK_OK) return status;
    if (report && !lk_candidates_is_whole(&step.candidates)) lk_candidates_list(&step.candidates);

    lk_token winner = request->uniforms
                          ? lk_candidates_quantile(step.candidates, request->uniforms[row->index])
                          : lk_gumbel_max(step.candidates, &noise);
    if (winner.id < 0) return LK_ROW_CHANGED;
    double mu = lk_mu_after(&step, winner);
    if (report && !lk_write_report(&step.candidates, winner, report)) return LK_ROW_CHANGED;
    lk_sampler_record(row->sampler, (uint32_t)winner.id, mu);
    return put_token(row, request, winner.id);
}

lk_status lk_count_survivors_row(lk_row *row, const lk_request *request) {
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_candidates candidates = lk_candidates_of(row);
    lk_apply_leading_cuts(&candidates);
    lk_candidates_list(&candidates);
    return put_token(row, request, candidates.count ? (int32_t)candidates.count : -1);
}
