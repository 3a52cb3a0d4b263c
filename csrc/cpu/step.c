#include "step.h"

#include "cuts.h"
#include "open.h"
#include "sampler/sampler.h"
#include "stages.h"

lk_status lk_begin_step(lk_row *row, lk_step *step) {
    const lk_sampler_config *config = &row->sampler->plan->config;
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_candidates *candidates = &step->candidates;
    *candidates = lk_candidates_of(row);
    lk_apply_cuts(candidates);
    if (lk_candidates_is_empty(candidates)) return LK_ROW_CHANGED;
    if (!row->sampler->plan->has_mu) return LK_OK;

    double mu = lk_sampler_mu(row->sampler);
    if (config->mirostat == 1) lk_cut_mirostat_1(candidates, mu);
    if (config->mirostat == 2) lk_cut_epsilon(candidates, exp2(-mu), 1);
    if (!config->mirostat) lk_candidates_list(candidates);
    step->total = lk_candidates_mass(candidates).total;
    step->measured = *candidates;
    if (!config->mirostat)
        lk_apply_adaptive_p(candidates, step->total, lk_adaptive_aim(config, mu));
    return LK_OK;
}

double lk_mu_after(const lk_step *step, lk_token token) {
    const lk_row *row = step->candidates.row;
    const lk_sampler_config *config = &row->sampler->plan->config;
    if (!row->sampler->plan->has_mu) return 0;
    double mu = lk_sampler_mu(row->sampler);
    size_t place = 0;
    while (!config->mirostat && row->scratch.ids[place] != token.id) place++;
    double y = config->mirostat ? token.y : row->scratch.saved_y[place];
    double logprob =
        lk_log_weight(y, step->measured.best, step->measured.temperature) - log(step->total);
    return lk_next_mu(config, mu, logprob);
}
