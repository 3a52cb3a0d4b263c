/* All that follows from a row's settings. Where the rows of a call share them, the host works it
 * out, since one GPU thread takes longer over that than a cluster takes to read the row. */
#pragma once

#include "row.cuh"

constexpr uint32_t stage_order(lk_stage a, lk_stage b, lk_stage c, lk_stage d) {
    return (uint32_t)(a | b << 8 | c << 16 | d << 24);
}
constexpr uint32_t TEMPERATURE_FIRST =
    stage_order(LK_STAGE_temperature, LK_STAGE_top_k, LK_STAGE_top_p, LK_STAGE_min_p);
constexpr uint32_t TEMPERATURE_LAST =
    stage_order(LK_STAGE_top_k, LK_STAGE_top_p, LK_STAGE_min_p, LK_STAGE_temperature);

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
LK_INLINE double temperature_of_sum(const lk_job &given, const Row &of) {
    const lk_settings &settings = of.settings;
    const lk_operation operation = given.operation;
    if (operation == LK_OP_SUMMARISE)
        return shard_is_weighed(given, of) ? shard_temperature(of) : 0;
    if (operation != LK_OP_SAMPLE && operation != LK_OP_VERIFY && operation != LK_OP_FILTER)
        return lk_gives_probabilities(operation) ? settings.temperature : 0;
    if (settings.temperature == 0) return 0;
    if (settings.top_p == 1)
        return of.sampler && of.sampler->final_logprobs ? settings.temperature : 0;
    double temperature = 1;
    for (uint32_t order = of.order; (order & 255) != LK_STAGE_top_p; order >>= 8) {
        uint32_t stage = order & 255;
        if (stage == LK_STAGE_temperature) temperature = settings.temperature;
        if (stage == LK_STAGE_top_k && settings.top_k > 0) return 0;
        if (stage == LK_STAGE_min_p && settings.min_p > 0) return 0;
    }
    return temperature;
}

/* The one temperature of all the cuts; 0 unless they come as top-k, top-p, min-p. */
LK_INLINE double temperature_of_cuts(const Row &of) {
    uint32_t order = of.order, last = 0;
    double temperature = (order & 255) == LK_STAGE_temperature ? of.settings.temperature : 1;
    for (; order; last = order & 255, order >>= 8)
        if ((order & 255) < last) return order == LK_STAGE_temperature ? temperature : 0;
    return temperature;
}

LK_INLINE FastPath fast_path_for_cuts(const lk_job &given, const Row &of, Plan &plan) {
    const lk_settings &settings = of.settings;
    const bool draws = given.operation != LK_OP_FILTER;
    if (given.by_ratio || (of.sampler && of.sampler->final_logprobs)) return NO_FAST_PATH;
    if (settings.temperature == 0) return draws ? TO_BEST : NO_FAST_PATH;
    const double temperature = temperature_of_cuts(of);
    if (draws != of.uses_noise || !is_moderate(temperature) || !is_moderate(settings.temperature) ||
        settings.top_k > MAX_FAST_K)
        return NO_FAST_PATH;
    plan.cut_scale = (float)(LOG2E / temperature);
    plan.inverse_temperature = (float)(1 / settings.temperature);
    /* Rounding must not switch top-p off. */
    plan.top_p = settings.top_p < 1 ? fminf((float)settings.top_p, 0x1.fffffep-1f) : 1;
    plan.depth = settings.min_p > 0 ? (float)(temperature * log(settings.min_p)) : -INFINITY;
    plan.k = (int)settings.top_k;
    if (plan.depth > -1e-30f && settings.min_p < 1) return NO_FAST_PATH;
    if (plan.k > 0 || draws) return plan.k > 0 ? BY_LIST : BY_GUMBEL;
    /* A filter's survivors are mostly few. */
    plan.k = MAX_FAST_K / 2;
    plan.k_is_guessed = true;
    bool cuts = settings.top_p < 1 ? of.mass_temperature == temperature : settings.min_p > 0;
    return cuts ? BY_LIST : NO_FAST_PATH;
}

LK_INLINE FastPath choose_fast_path(const lk_job &given, const Row &of, Plan &plan) {
    if (!of.bare || given.sparse || of.blocks > MAX_ROUNDS * LK_THREADS) return NO_FAST_PATH;
    plan.cut_scale = plan.mass_scale;
    plan.k = given.k;
    plan.k_is_guessed = false;
    switch (given.operation) {
    case LK_OP_ARGMAX: return TO_BEST;
    case LK_OP_SAMPLE:
    case LK_OP_VERIFY:
    case LK_OP_FILTER: return fast_path_for_cuts(given, of, plan);
    case LK_OP_LOGSUMEXP:
    case LK_OP_NLL:
    case LK_OP_LOG_SOFTMAX: return of.mass_temperature ? BY_SUM : NO_FAST_PATH;
    case LK_OP_TOP_LOGPROBS:
    case LK_OP_TOP_K:
        if (given.operation == LK_OP_TOP_LOGPROBS && !of.mass_temperature) return NO_FAST_PATH;
        if (given.out_dtype != LK_FLOAT32) return NO_FAST_PATH;
        return given.k > 0 && given.k <= MAX_FAST_K ? BY_LIST : NO_FAST_PATH;
    default: return NO_FAST_PATH;
    }
}

/* The row needs its settings, its sampler and that one's mask. */
LK_INLINE void plan_row(const lk_job &given, Row &of) {
    const lk_settings &settings = of.settings;
    of.order = of.sampler                  ? of.sampler->order
               : settings.temperature_last ? TEMPERATURE_LAST
                                           : TEMPERATURE_FIRST;
    of.cap = settings.softcap;

    lk_rows limits = {};
    limits.vocab_size = given.vocab_size;
    int end = (int)lk_end_of_tokens(&limits, &settings, given.first_id + given.width);
    of.begin = given.first_id;
    of.end = end > given.first_id ? end : given.first_id;
    of.first_block = origin_of(of.begin) / LK_BLOCK;
    of.blocks = blocks_of(of.begin, of.end);

    of.single = given.source_count == 1 && given.source.weight == 1 && !given.wide &&
                !given.plausibility_tops;
    of.masked = (given.mask_kind || of.masks[1].data) && !given.unmasked;
    of.exact_tops = of.single && of.cap == 0;
    of.bare = of.exact_tops && !of.masked;
    of.has_sparse = false;
    of.kept = WHOLE_ROW;
    of.zero = of.residual_total = 0;
    of.unit = 1;

    const bool of_shard = given.operation == LK_OP_SUMMARISE;
    const bool samples = of_shard
                             ? given.draws && settings.top_k <= 0
                             : given.operation == LK_OP_SAMPLE || given.operation == LK_OP_VERIFY;
    of.uses_noise = samples && settings.temperature > 0 && !given.draw.use_uniform;
    if (settings.temperature == 0 &&
        (of_shard ? given.weighs && !given.draws : lk_gives_probabilities(given.operation)))
        of.status = REFUSED;
    double temperature = of.status ? 0 : temperature_of_sum(given, of);
    bool summable = is_moderate(temperature) && !given.wide && !given.exact_total;
    of.mass_temperature = summable ? temperature : 0;
    of.mass_scale = summable ? LOG2E / temperature : 0;

    Plan &plan = of.plan;
    plan.operation = given.operation;
    plan.temperature = settings.temperature;
    plan.mass_scale = (float)of.mass_scale;
    plan.results = given.tokens ? (void *)given.tokens : given.numbers;
    plan.fast_path = of.status ? NO_FAST_PATH : choose_fast_path(given, of, plan);
}

/* A call whose rows are alike: all that its kernel reads at first, in few cache lines. */
struct Planned {
    const char *data;
    int64_t row_stride, token_stride;
    lk_dtype dtype;
    int begin, end, cluster_size, slots;
    bool counts_rows;
    Plan plan;
    lk_noise noise;
    lk_column seed, step, target;
};

/* False if the rows differ in more than their address, seed, step and target. */
inline bool plan_call(const lk_job &given, Row &first, Planned &call) {
    if (given.samplers || given.row_settings || given.has_setting_columns || given.row_draws ||
        given.source.rows.offsets || given.columns[LK_COLUMN_sequence].bits ||
        given.columns[LK_COLUMN_target].on_host)
        return false;
    first = {};
    first.settings = given.settings;
    plan_row(given, first);
    const lk_source &source = given.source;
    call = {source.rows.data,
            source.rows.stride,
            source.token_stride,
            source.dtype,
            first.begin,
            first.end,
            given.cluster_size,
            given.slots,
            given.counts_rows,
            first.plan,
            {given.draw.seed, given.draw.step, given.draw.sequence, LK_USE_TOKEN},
            given.columns[LK_COLUMN_seed],
            given.columns[LK_COLUMN_step],
            given.columns[LK_COLUMN_target]};
    return true;
}
