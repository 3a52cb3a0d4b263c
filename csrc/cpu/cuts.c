#include "cuts.h"

#include "penalties.h"
#include "sampler/sampler.h"
#include "stages.h"

static void apply_stage(lk_candidates *candidates, lk_stage stage) {
    const lk_sampler *sampler = candidates->row->sampler;
    const lk_sampler_config *config = &sampler->plan->config;
    const lk_settings *settings = &config->settings;
    size_t min_keep = (size_t)lk_min_keep(config, stage);
    switch (stage) {
    case LK_STAGE_penalties:
    case LK_STAGE_dry: lk_penalise_candidates(candidates, stage); break;
    case LK_STAGE_temperature:
        if (config->dynatemp_range > 0)
            lk_set_dynamic_temperature(candidates, config);
        else
            lk_set_temperature(candidates, settings->temperature);
        break;
    case LK_STAGE_top_n_sigma: lk_cut_n_sigma(candidates, config->top_n_sigma); break;
    case LK_STAGE_top_h: lk_cut_top_h(candidates, config->top_h); break;
    case LK_STAGE_top_k: lk_candidates_top_k(candidates, (size_t)settings->top_k); break;
    case LK_STAGE_top_p: lk_cut_top_p(candidates, settings->top_p, min_keep); break;
    case LK_STAGE_min_p: lk_cut_min_p(candidates, settings->min_p, min_keep); break;
    case LK_STAGE_typical_p: lk_cut_typical(candidates, config->typical_p, min_keep); break;
    case LK_STAGE_epsilon_cutoff:
        lk_cut_epsilon(candidates, config->epsilon_cutoff, min_keep);
        break;
    case LK_STAGE_eta_cutoff: lk_cut_eta(candidates, config->eta_cutoff, min_keep); break;
    case LK_STAGE_xtc: {
        lk_noise coin = lk_sampler_noise(sampler, LK_USE_XTC);
        if (lk_uniform(&coin) < config->xtc_probability)
            lk_cut_xtc(candidates, config->xtc_threshold, &sampler->plan->xtc_exempt, min_keep);
        break;
    }
    case LK_STAGE_COUNT: break;
    }
}

static void apply_stages(lk_candidates *candidates, int end) {
    const lk_plan *plan = candidates->row->sampler->plan;
    if (end > candidates->row->stage_limit) end = candidates->row->stage_limit;
    for (int i = plan->early_count; i < end && !lk_candidates_is_empty(candidates); i++)
        apply_stage(candidates, plan->stages[i]);
}

void lk_apply_leading_cuts(lk_candidates *candidates) {
    apply_stages(candidates, candidates->row->sampler->plan->leading_count);
}

void lk_apply_settings(lk_candidates *candidates) {
    const lk_settings *settings = candidates->row->settings;
    if (!settings->temperature_last || settings->temperature == 0)
        lk_set_temperature(candidates, settings->temperature);
    if (settings->temperature == 0) return;
    if (settings->top_k > 0) lk_candidates_top_k(candidates, (size_t)settings->top_k);
    lk_candidates_top_p(candidates, settings->top_p);
    if (settings->min_p > 0) lk_cut_min_p(candidates, settings->min_p, 1);
    lk_set_temperature(candidates, settings->temperature);
}

void lk_apply_cuts(lk_candidates *candidates) {
    if (candidates->row->sampler)
        apply_stages(candidates, candidates->row->sampler->plan->stage_count);
    else
        lk_apply_settings(candidates);
}
