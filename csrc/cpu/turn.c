#include "turn.h"

#include "cuts.h"
#include "open.h"
#include "sampler/sampler.h"
#include "stages.h"

lk_status lk_begin_turn(lk_row *row, lk_turn *turn) {
    const lk_sampler_config *config = &row->sampler->plan->config;
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_pool *pool = &turn->pool;
    *pool = lk_pool_of(row);
    lk_apply_cuts(pool);
    if (lk_pool_is_empty(pool)) return LK_ROW_CHANGED;
    if (!row->sampler->plan->has_control) return LK_OK;

    double control = lk_sampler_control(row->sampler);
    if (config->mirostat == 1) lk_cut_mirostat_1(pool, control);
    if (config->mirostat == 2) lk_cut_epsilon(pool, exp2(-control), 1);
    if (!config->mirostat) lk_pool_list(pool);
    turn->total = lk_pool_mass(pool).total;
    turn->judged = *pool;
    if (!config->mirostat)
        lk_favour_probability(pool, turn->total,
                              lk_lesser(lk_greater(2 * config->adaptive_target - control, 0), 1));
    return LK_OK;
}

double lk_control_after(const lk_turn *turn, lk_token token) {
    const lk_row *row = turn->pool.row;
    const lk_sampler_config *config = &row->sampler->plan->config;
    if (!row->sampler->plan->has_control) return 0;
    double control = lk_sampler_control(row->sampler);
    size_t place = 0;
    while (!config->mirostat && row->scratch.ids[place] != token.id) place++;
    double y = config->mirostat ? token.y : row->scratch.saved_y[place];
    double logprob =
        lk_log_weight(y, turn->judged.best, turn->judged.temperature) - log(turn->total);
    if (config->mirostat)
        return control - config->mirostat_eta * (-logprob * LK_LOG2E - config->mirostat_tau);
    return config->adaptive_decay * control + (1 - config->adaptive_decay) * exp(logprob);
}
