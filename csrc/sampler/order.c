/* Which stages run, and in what order. */
#include "common/errors.h"
#include "sampler.h"

static bool is_on(const lk_plan *plan, lk_stage stage) {
    const lk_sampler_config *config = &plan->config;
    const bool on[LK_STAGE_COUNT] = {
        [LK_STAGE_penalties] = plan->has_penalties,
        [LK_STAGE_dry] = plan->has_dry,
        [LK_STAGE_temperature] = config->settings.temperature != 1 || config->dynatemp_range > 0,
        [LK_STAGE_top_n_sigma] = config->top_n_sigma > 0,
        [LK_STAGE_top_h] = config->top_h > 0,
        [LK_STAGE_top_k] = config->settings.top_k > 0,
        [LK_STAGE_top_p] = config->settings.top_p < 1,
        [LK_STAGE_min_p] = config->settings.min_p > 0,
        [LK_STAGE_typical_p] = config->typical_p < 1,
        [LK_STAGE_epsilon_cutoff] = config->epsilon_cutoff > 0,
        [LK_STAGE_eta_cutoff] = config->eta_cutoff > 0,
        [LK_STAGE_xtc] = config->xtc_probability > 0,
    };
    return on[stage];
}

static bool is_penalty(lk_stage stage) {
    return stage == LK_STAGE_penalties || stage == LK_STAGE_dry;
}

static bool keeps_the_best(lk_stage stage) {
    return !is_penalty(stage) && stage != LK_STAGE_typical_p && stage != LK_STAGE_xtc;
}

static bool may_lead(const lk_plan *plan, lk_stage stage) {
    return stage == LK_STAGE_top_k || stage == LK_STAGE_top_p || stage == LK_STAGE_min_p ||
           (stage == LK_STAGE_temperature && plan->config.dynatemp_range == 0);
}

static void add_if_on(lk_plan *plan, lk_stage stage) {
    if (is_on(plan, stage)) plan->stages[plan->stage_count++] = stage;
}

static lk_status list_stages(lk_plan *plan, char *error) {
    const lk_sampler_config *config = &plan->config;
    bool named[LK_STAGE_COUNT] = {0}, last = config->settings.temperature_last;
    for (size_t i = 0; config->order && i < config->order_count; i++) {
        lk_stage stage = config->order[i];
        if ((unsigned)stage >= LK_STAGE_COUNT)
            return lk_set_error(error, "order has an unknown stage");
        if (named[stage]) return lk_set_error(error, "order names %s twice", lk_stage_names[stage]);
        named[stage] = true;
    }
    if (config->order && last &&
        (!config->order_count || config->order[config->order_count - 1] != LK_STAGE_temperature))
        return lk_set_error(error,
                            "temperature_last is set, but order does not end with temperature");
    for (lk_stage stage = 0; stage < LK_STAGE_COUNT; stage++) {
        if (named[stage] || (last && stage == LK_STAGE_temperature)) continue;
        if (config->order && is_on(plan, stage) && !is_penalty(stage))
            return lk_set_error(error, "%s is on, but order does not name it",
                                lk_stage_names[stage]);
        add_if_on(plan, stage);
    }
    for (size_t i = 0; config->order && i < config->order_count; i++)
        add_if_on(plan, config->order[i]);
    if (!config->order && last) add_if_on(plan, LK_STAGE_temperature);
    return LK_OK;
}

/* At temperature 0, cuts that keep the best token change nothing, and neither do later stages. */
static bool is_greedy(const lk_plan *plan) {
    if (plan->config.settings.temperature > 0 || plan->config.dynatemp_range > 0) return false;
    for (int i = plan->early_count; plan->stages[i] != LK_STAGE_temperature; i++)
        if (!keeps_the_best(plan->stages[i])) return false;
    return true;
}

lk_status lk_plan_order(lk_plan *plan, char error[LK_ERROR_SIZE]) {
    if (list_stages(plan, error)) return LK_BAD_ARGUMENT;
    int at = 0, cuts = 0;
    while (at < plan->stage_count && is_penalty(plan->stages[at])) at++;
    plan->early_count = at;
    bool greedy = is_greedy(plan);
    if (greedy) {
        plan->stages[at] = LK_STAGE_temperature;
        plan->stage_count = at + 1;
    }
    for (; at < plan->stage_count && may_lead(plan, plan->stages[at]); at++)
        cuts += plan->stages[at] != LK_STAGE_temperature;
    plan->leading_count = at;
    bool plain = at == plan->stage_count && !plan->has_mu && !plan->config.final_logprobs;
    plan->kind = greedy  ? LK_CHAIN_GREEDY
                 : plain ? (cuts ? LK_CHAIN_PLAIN : LK_CHAIN_UNCUT)
                         : (cuts ? LK_CHAIN_LEADING : LK_CHAIN_OTHER);
    return LK_OK;
}
