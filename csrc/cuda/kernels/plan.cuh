/* All that follows from a row's settings. Where the rows of a call share them, the host works it
 * out, as it does for each slot, since one GPU thread takes longer over that than a cluster takes
 * to read the row. */
#pragma once

#include "values.cuh"

/* Those that are on. */
LK_INLINE lk_order order_of(const lk_settings &settings) {
    const lk_order temperature = lk_order_before(LK_STAGE_temperature, 0);
    if (settings.temperature == 0) return temperature;
    lk_order order = settings.temperature_last ? temperature : 0;
    if (settings.min_p > 0) order = lk_order_before(LK_STAGE_min_p, order);
    if (settings.top_p < 1) order = lk_order_before(LK_STAGE_top_p, order);
    if (settings.top_k > 0) order = lk_order_before(LK_STAGE_top_k, order);
    return settings.temperature_last ? order : lk_order_before(LK_STAGE_temperature, order);
}

/* Outside this range, float32 cannot hold the reciprocal. */
LK_INLINE bool is_moderate(double temperature) { return temperature > 1e-30 && temperature < 1e30; }

/* That of a shard's masses. */
LK_INLINE double shard_temperature(const Row &of) {
    const lk_settings &settings = of.settings;
    return settings.temperature == 0 || (of.uses_noise && settings.temperature_last)
               ? 1
               : settings.temperature;
}

LK_INLINE bool shard_is_weighed(const lk_job &given, const Row &of) {
    return given.weighs && (!given.draws || (of.uses_noise && of.settings.top_p < 1));
}

/* The temperature at which the whole row will be summed; 0 if it will not. */
LK_INLINE double temperature_of_sum(const lk_job &given, const Row &of, const lk_slot *own) {
    const lk_operation operation = given.operation;
    if (operation == LK_OP_SUMMARISE)
        return shard_is_weighed(given, of) ? shard_temperature(of) : 0;
    if (operation != LK_OP_SAMPLE && operation != LK_OP_VERIFY && operation != LK_OP_FILTER)
        return lk_gives_probabilities(operation) ? of.settings.temperature : 0;
    double temperature = 1;
    bool is_whole = true;
    for (lk_order order = of.order; order; order >>= 4) {
        const lk_stage stage = lk_first_stage(order);
        if (stage == LK_STAGE_top_p || stage == LK_STAGE_epsilon_cutoff || stage == LK_STAGE_xtc)
            return temperature;
        if (stage == LK_STAGE_min_p) /* Masses still bound what ranks before a token. */
            is_whole = false;
        else if (stage == LK_STAGE_temperature && !(own && own->config.dynatemp_range > 0))
            temperature = of.settings.temperature;
        else
            return 0;
    }
    return is_whole && own && own->config.final_logprobs ? temperature : 0;
}

LK_INLINE double temperature_of_exact_sums(const Row &of, const lk_slot &own) {
    double temperature = 1;
    for (lk_order order = of.order; order; order >>= 4) {
        const lk_stage stage = lk_first_stage(order);
        if (stage == LK_STAGE_top_n_sigma) return SUMS_OF_Y;
        if (stage != LK_STAGE_temperature)
            return stage == LK_STAGE_typical_p || stage == LK_STAGE_eta_cutoff ? temperature : 0;
        if (own.config.dynatemp_range > 0) return 1;
        temperature = is_moderate(of.settings.temperature) ? of.settings.temperature : 0;
    }
    return own.has_mu && own.config.mirostat != 1 ? temperature : 0;
}

/* For temperature, top-k, top-p and min-p, in any order. */
LK_INLINE FastPath fast_path_for_cuts(const lk_job &given, const Row &of, const lk_slot *own,
                                      Plan &plan) {
    const lk_settings &settings = of.settings;
    const bool draws = given.operation != LK_OP_FILTER;
    if (given.by_ratio) return NO_FAST_PATH;
    if (own && (own->config.final_logprobs || own->has_mu || own->config.dynatemp_range > 0))
        return NO_FAST_PATH;
    plan.k = 1;
    if (settings.temperature == 0) return draws && of.order < 16 ? TO_BEST : NO_FAST_PATH;
    if (draws != of.uses_noise || !is_moderate(settings.temperature) || settings.top_k > MAX_FAST_K)
        return NO_FAST_PATH;
    plan.k = 0;
    plan.top_p = 1;
    plan.depth = -INFINITY;
    const double inverse = 1 / settings.temperature;
    bool is_scaled = false;
    for (lk_order order = of.order; order; order >>= 4) {
        const lk_stage stage = lk_first_stage(order);
        if (stage == LK_STAGE_temperature) {
            is_scaled = true;
        } else if (stage == LK_STAGE_top_k) {
            plan.k = (int)settings.top_k;
            plan.k_leads_p = plan.top_p == 1;
        } else if (own && lk_min_keep(&own->config, stage) > 1) {
            return NO_FAST_PATH;
        } else if (stage == LK_STAGE_top_p) {
            plan.cut_scale = (float)(is_scaled ? LOG2E * inverse : LOG2E);
            plan.top_p =
                fminf((float)settings.top_p, 0x1.fffffep-1f); /* Rounding must leave it on. */
        } else if (stage == LK_STAGE_min_p) {
            /* logf has 1 ulp, and log1pf keeps the precision of a share near 1. */
            const float share = (float)settings.min_p, rest = (float)(settings.min_p - 1);
            plan.depth = (share > 0.5f ? log1pf(rest) : logf(share)) *
                         (is_scaled ? (float)settings.temperature : 1);
            plan.min_p_leads_p = plan.top_p == 1;
            if (!(share > 1e-30f && (plan.depth < -1e-30f || rest == 0))) return NO_FAST_PATH;
        } else {
            return NO_FAST_PATH;
        }
    }
    plan.inverse_temperature = (float)inverse;
    if (plan.top_p < 1 && !plan.k_leads_p && !of.mass_temperature) return NO_FAST_PATH;
    if (plan.k > 0 || draws) return plan.k > 0 ? BY_LIST : BY_GUMBEL;
    /* A filter's survivors are mostly few. */
    plan.k = MAX_FAST_K / 2;
    plan.k_is_guessed = true;
    return plan.top_p < 1 || settings.min_p > 0 ? BY_LIST : NO_FAST_PATH;
}

LK_INLINE bool suits_fast_paths(const Row &of) {
    return of.single && (of.cap == 0 || is_moderate_cap(of.cap)) &&
           of.blocks <= MAX_ROUNDS * LK_THREADS;
}

LK_INLINE FastPath choose_fast_path(const lk_job &given, const Row &of, const lk_slot *own,
                                    Plan &plan) {
    if (!suits_fast_paths(of)) return NO_FAST_PATH;
    switch (given.operation) {
    case LK_OP_ARGMAX: plan.k = 1; return TO_BEST;
    case LK_OP_SAMPLE:
    case LK_OP_VERIFY:
    case LK_OP_FILTER: return fast_path_for_cuts(given, of, own, plan);
    case LK_OP_LOG_SOFTMAX: return of.bare && of.mass_temperature ? BY_SUM : NO_FAST_PATH;
    case LK_OP_LOGSUMEXP:
    case LK_OP_NLL: return of.mass_temperature && !given.logsumexps ? BY_SUM : NO_FAST_PATH;
    case LK_OP_REPORT:
    case LK_OP_TOP_LOGPROBS:
        return of.mass_temperature && of.k <= MAX_FAST_K ? BY_LIST : NO_FAST_PATH;
    case LK_OP_TOP_K: return of.k <= MAX_FAST_K ? BY_LIST : NO_FAST_PATH;
    default: return NO_FAST_PATH;
    }
}

/* What also depends on the call. The row needs its settings. `own` is its slot, or NULL. */
LK_INLINE void plan_shape(const lk_job &given, Row &of, const lk_slot *own) {
    of.cap = given.adjusted ? 0 : of.settings.softcap;
    of.k = own && given.operation == LK_OP_SAMPLE ? max(min((int)own->config.logprobs, given.k), 0)
                                                  : given.k;
    lk_rows limits = {};
    limits.vocab_size = given.vocab_size;
    of.end = max((int)lk_end_of_tokens(&limits, &of.settings, of.begin + given.width), of.begin);
    of.blocks = blocks_of(of.begin, of.end);
    of.marked = needs_marks(given, own) && !given.unadjusted;
    of.plain = of.exact_tops = of.single && of.cap == 0;
    of.bare = of.plain && !of.marked;
}

LK_INLINE void plan_row(const lk_job &given, Row &of, const lk_slot *own) {
    const lk_settings &settings = of.settings;
    plan_shape(given, of, own);
    of.order = own ? own->order : order_of(settings);
    const bool of_shard = given.operation == LK_OP_SUMMARISE;
    const bool samples = of_shard
                             ? given.draws && settings.top_k <= 0
                             : given.operation == LK_OP_SAMPLE || given.operation == LK_OP_VERIFY;
    const bool is_greedy = settings.temperature == 0 && of.order < 16 &&
                           !(own && (own->config.dynatemp_range > 0 || own->has_mu));
    of.uses_noise = samples && !is_greedy && !given.draw.use_uniform;
    of.lacks_temperature =
        settings.temperature == 0 &&
        (of_shard ? given.weighs && !given.draws : lk_gives_probabilities(given.operation));
    double temperature = temperature_of_sum(given, of, own);
    bool summable = is_moderate(temperature) && !given.wide && !given.exact_total;
    of.mass_temperature = summable ? temperature : 0;
    of.mass_scale = summable ? LOG2E / temperature : 0;

    of.sums_temperature = own && samples && of.plain ? temperature_of_exact_sums(of, *own) : 0;

    Plan plan = {};
    plan.operation = given.operation;
    plan.temperature = settings.temperature;
    plan.cut_scale = plan.mass_scale = (float)of.mass_scale;
    plan.k = of.k;
    plan.results = given.tokens ? (void *)given.tokens : given.numbers;
    plan.fast_path = choose_fast_path(given, of, own, plan);
    of.plan = plan;
}

/* What each thread block starts from. It is planned if all rows have the same settings. */
inline Row plan_call(const lk_job &given) {
    Row first = {};
    first.settings = given.settings;
    first.target = -1;
    first.begin = given.first_id;
    first.first_block = origin_of(first.begin) / LK_BLOCK;
    first.unit = 1;
    first.single = given.source_count == 1 && given.source.weight == 1 && !given.wide &&
                   !given.plausibility_tops;
    first.is_planned = !given.slots.count && !given.row_settings && !given.has_setting_columns;
    if (first.is_planned) plan_row(given, first, nullptr);
    first.takes_slots_plan = given.slots.count && first.single && !given.adjusted &&
                             (given.operation == LK_OP_SAMPLE || given.operation == LK_OP_VERIFY) &&
                             !given.by_ratio && !given.draw.use_uniform &&
                             given.entries <= MAX_ROUNDS * LK_THREADS;
    return first;
}

/* Leaves in a slot the plan of its draws from a single source. */
inline void plan_slot(lk_slot &own) {
    lk_job given = {};
    given.operation = LK_OP_SAMPLE;
    given.width = 1;
    Row first = {};
    first.settings = own.config.settings;
    first.single = true;
    plan_row(given, first, &own);
    static_assert(sizeof(RowPlan) <= sizeof own.plan, "a slot has room for its plan");
    memcpy(own.plan, (const RowPlan *)&first, sizeof(RowPlan));
}

/* A call whose rows are alike: all that its kernel reads at first, in few cache lines. */
struct Planned {
    const char *data;
    int64_t row_stride, token_stride;
    lk_dtype dtype;
    int begin, end, cluster_size, entries;
    bool counts_rows;
    Plan plan;
    lk_noise noise;
    lk_column seed, step, target;
};

/* False if the rows differ in more than their address, seed, step and target. */
inline bool describe_call(const lk_job &given, const Row &first, Planned &call) {
    if (!first.is_planned || given.row_draws || given.source.rows.offsets ||
        given.columns[LK_COLUMN_sequence].bits || given.columns[LK_COLUMN_target].on_host)
        return false;
    const lk_source &source = given.source;
    call = {source.rows.data,
            source.rows.stride,
            source.token_stride,
            source.dtype,
            first.begin,
            first.end,
            given.cluster_size,
            given.entries,
            given.counts_rows,
            first.plan,
            {given.draw.seed, given.draw.step, given.draw.sequence, LK_USE_TOKEN},
            given.columns[LK_COLUMN_seed],
            given.columns[LK_COLUMN_step],
            given.columns[LK_COLUMN_target]};
    return true;
}
