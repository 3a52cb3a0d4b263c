#include "step.h"

#include "cuts.h"
#include "open.h"
#include "sampler/sampler.h"
#include "stages.h"
#include "winner.h"

/* The first stage that looks at the whole row, and what stands around it. */
typedef struct outline {
    lk_stage stage; /* LK_STAGE_COUNT if there is only a fixed temperature, or nothing */
    double before;  /* the temperature that it meets */
    double after;   /* that of the draw, if only the temperature follows it; else 0 */
} outline;

static outline outline_of(const lk_plan *plan) {
    const lk_sampler_config *config = &plan->config;
    outline found = {LK_STAGE_COUNT, 1, 1};
    for (int i = plan->early_count; i < plan->stage_count; i++) {
        const lk_stage stage = plan->stages[i];
        if (stage == LK_STAGE_temperature && !(config->dynatemp_range > 0)) {
            if (found.stage == LK_STAGE_COUNT) found.before = config->settings.temperature;
            if (found.after > 0) found.after = config->settings.temperature;
        } else if (found.stage == LK_STAGE_COUNT) {
            found.stage = stage;
        } else {
            found.after = 0;
        }
    }
    if (plan->has_mu) found.after = 0;
    return found;
}

/* Sums the row's weight during the scan, if a stage will ask for an estimate of it. */
static lk_status read_for(lk_row *row, outline steps, bool only_draws) {
    const lk_sampler_config *config = &row->sampler->plan->config;
    const lk_stage stage = steps.stage;
    const bool finds_winner = stage == LK_STAGE_typical_p || stage == LK_STAGE_temperature;
    const bool wants_entropy =
        stage == LK_STAGE_eta_cutoff || (finds_winner && only_draws && steps.after > 0);
    const bool wants_total = stage == LK_STAGE_epsilon_cutoff ||
                             (stage == LK_STAGE_top_p && lk_min_keep(config, stage) > 1) ||
                             (stage == LK_STAGE_COUNT && config->mirostat == 2 &&
                              !lk_is_low_cutoff(exp2(-lk_sampler_mu(row->sampler))));
    return lk_row_read_for_mass(row, wants_entropy || wants_total ? steps.before : 0, wants_total);
}

static bool keep_winner(lk_candidates *candidates, lk_token winner) {
    if (winner.id < 0) return false;
    const lk_scratch *scratch = &candidates->row->scratch;
    scratch->y[0] = scratch->saved_y[0] = candidates->best = winner.y;
    scratch->ids[0] = winner.id;
    candidates->listed = true;
    candidates->count = 1;
    return true;
}

static bool keep_early_winner(lk_candidates *candidates, outline steps, const lk_noise *noise) {
    const lk_sampler_config *config = &candidates->row->sampler->plan->config;
    if (!noise || !(steps.after > 0)) return false;
    lk_candidates whole = *candidates;
    whole.temperature = steps.before;
    if (steps.stage == LK_STAGE_temperature)
        return keep_winner(candidates, lk_dynamic_winner(whole, config, noise));
    return steps.stage == LK_STAGE_typical_p && lk_min_keep(config, steps.stage) == 1 &&
           keep_winner(candidates, lk_typical_winner(whole, config->typical_p, steps.after, noise));
}

static void apply_adaptive_p(lk_step *step, double aim, const lk_noise *noise) {
    lk_candidates *candidates = &step->candidates;
    const bool is_whole = lk_candidates_is_whole(candidates);
    if (!is_whole) lk_candidates_list(candidates);
    step->total = lk_candidates_total(candidates);
    step->measured = *candidates;
    if (is_whole) {
        if (noise &&
            keep_winner(candidates, lk_adaptive_winner(*candidates, step->total, aim, noise)))
            return;
        lk_candidates_list(candidates);
        lk_candidates_mass(candidates); /* for the weights that it leaves in the scratch */
    }
    lk_apply_adaptive_p(candidates, step->total, aim);
}

lk_status lk_begin_step(lk_row *row, const lk_noise *noise, lk_step *step) {
    const lk_sampler_config *config = &row->sampler->plan->config;
    const outline steps = outline_of(row->sampler->plan);
    lk_status status = read_for(row, steps, noise);
    if (status != LK_OK) return status;
    lk_candidates *candidates = &step->candidates;
    *candidates = lk_candidates_of(row);
    if (keep_early_winner(candidates, steps, noise)) return LK_OK;
    lk_apply_cuts(candidates);
    if (lk_candidates_is_empty(candidates)) return LK_ROW_CHANGED;
    if (!row->sampler->plan->has_mu) return LK_OK;

    double mu = lk_sampler_mu(row->sampler);
    if (!config->mirostat) {
        apply_adaptive_p(step, lk_adaptive_aim(config, mu), noise);
        return LK_OK;
    }
    step->total = config->mirostat == 1 ? lk_cut_mirostat_1(candidates, mu)
                                        : lk_cut_mirostat_2(candidates, mu);
    step->measured = *candidates;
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
