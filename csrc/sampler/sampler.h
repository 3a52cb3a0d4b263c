/* A sampler: its plan, its history, and what is kept up to date with that history. */
#pragma once

#include "contract/noise.h"
#include "plan.h"
#include "repeats.h"
#include "token_counts.h"

/* What DRY and the n-gram ban need to know after each token. */
typedef struct lk_repeat_state {
    int32_t dry_state, ngram_state;     /* of the endings that they look at */
    int32_t breaker_start, breaker_end; /* of the breaker that starts last; -1 if none */
} lk_repeat_state;

struct lk_sampler {
    lk_plan *plan;
    uint64_t text_seed; /* with the prompt folded in */
    size_t prompt_length;
    LK_ARRAY(uint32_t) tokens; /* the prompt too */
    LK_ARRAY(double) mus;      /* after each token past the prompt */
    LK_ARRAY(lk_repeat_state) repeat_states;
    lk_token_counts counts;
    lk_repeats repeats;
    int64_t last_row; /* in the last call that made room; believed only if that row points back */
    /* For lk_sampler_next. They are no part of the history, and are not copied. */
    void *scratch;
    size_t scratch_size;
    char error[LK_ERROR_SIZE];
};

/* lk_sampler_reserve must have made room. */
void lk_sampler_record(lk_sampler *sampler, uint32_t token, double mu);

double lk_sampler_mu(const lk_sampler *sampler);

static inline const lk_settings *lk_settings_of(const lk_call *call, int64_t row) {
    if (call->samplers) return &call->samplers[row]->plan->config.settings;
    return &call->settings[call->settings_count > 1 ? row : 0];
}

static inline size_t lk_sampler_step(const lk_sampler *sampler) {
    return sampler->tokens.count - sampler->prompt_length;
}

static inline lk_noise lk_sampler_noise(const lk_sampler *sampler, lk_noise_use use) {
    return (lk_noise){sampler->text_seed, (uint32_t)lk_sampler_step(sampler),
                      (uint32_t)sampler->plan->config.sequence, use};
}

static inline lk_repeat_state lk_sampler_repeat_state(const lk_sampler *sampler) {
    return sampler->repeat_states.count ? LK_LAST(sampler->repeat_states)
                                        : (lk_repeat_state){0, 0, -1, -1};
}

/* Whether the history, from `start` on, ends with these tokens. */
static inline bool lk_history_ends_with(const lk_sampler *sampler, size_t start,
                                        const uint32_t *ids, size_t count) {
    size_t end = sampler->tokens.count;
    return end - start >= count &&
           !memcmp(sampler->tokens.items + end - count, ids, count * sizeof *ids);
}
