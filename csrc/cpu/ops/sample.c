/* The operations that give one token, or one count, a row. */
#include "cpu/cuts.h"
#include "cpu/race.h"
#include "cpu/report.h"
#include "cpu/turn.h"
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
    lk_pool pool = lk_pool_of(row);
    lk_apply_cuts(&pool);
    if (draw->use_uniform) return put_token(row, request, lk_pool_quantile(pool, draw->uniform).id);
    lk_noise noise = {draw->seed, draw->step, draw->sequence, LK_USE_TOKEN};
    return put_token(row, request, lk_race(pool, &noise).id);
}

lk_status lk_argmax_row(lk_row *row, const lk_request *request) {
    lk_status status = lk_row_read(row);
    return status != LK_OK ? status : put_token(row, request, lk_row_best(row).id);
}

lk_status lk_sampler_sample_row(lk_row *row, const lk_request *request) {
    lk_report *report = lk_wanted_report(request, row->index);
    lk_turn turn;
    lk_status status = lk_begin_turn(row, &turn);
    if (status != LK_OK) return status;
    if (report && !lk_pool_is_whole(&turn.pool)) lk_pool_list(&turn.pool);

    lk_noise noise = lk_sampler_noise(row->sampler, LK_USE_TOKEN);
    lk_token winner = request->uniforms ? lk_pool_quantile(turn.pool, request->uniforms[row->index])
                                        : lk_race(turn.pool, &noise);
    if (winner.id < 0) return LK_ROW_CHANGED;
    double control = lk_control_after(&turn, winner);
    if (report && !lk_write_report(&turn.pool, winner, report)) return LK_ROW_CHANGED;
    lk_sampler_record(row->sampler, (uint32_t)winner.id, control);
    return put_token(row, request, winner.id);
}

lk_status lk_count_survivors_row(lk_row *row, const lk_request *request) {
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_pool pool = lk_pool_of(row);
    lk_apply_leading_cuts(&pool);
    lk_pool_list(&pool);
    return put_token(row, request, pool.count ? (int32_t)pool.count : -1);
}
