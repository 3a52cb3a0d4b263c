#include "sampler.h"

#include "common/errors.h"
#include "common/float_mode.h"

#define LK_SAMPLER_ARRAYS(X)                                                                       \
    X(tokens)                                                                                      \
    X(mus) X(repeat_states) LK_TOKEN_COUNTS_ARRAYS(X, counts) LK_REPEATS_ARRAYS(X, repeats)

static bool has_repeat_states(const lk_plan *plan) { return plan->has_dry || plan->tracks_repeats; }

static void free_history(lk_sampler *sampler) {
#define LK_FREE(array) free(sampler->array.items);
    LK_SAMPLER_ARRAYS(LK_FREE)
}

lk_status lk_sampler_new(const lk_sampler_config *config, lk_sampler **out,
                         char error[LK_ERROR_SIZE]) {
    if (!out || !error) return LK_BAD_ARGUMENT;
    lk_sampler *sampler = calloc(1, sizeof *sampler);
    lk_float_mode mode = lk_enter_float_mode();
    lk_status status = sampler ? lk_plan_new(config, &sampler->plan, error) : LK_NO_MEMORY;
    lk_leave_float_mode(mode);
    if (status == LK_NO_MEMORY) strcpy(error, LK_NO_MEMORY_ERROR);
    if (status == LK_OK)
        *out = sampler;
    else
        free(sampler);
    return status;
}

void lk_sampler_free(lk_sampler *sampler) {
    if (!sampler) return;
    lk_plan_release(sampler->plan);
    free_history(sampler);
    free(sampler->scratch);
    free(sampler);
}

lk_sampler *lk_sampler_copy(const lk_sampler *sampler) {
    lk_sampler *copy = sampler ? calloc(1, sizeof *copy) : NULL;
    if (!copy) return NULL;
    copy->plan = sampler->plan;
    copy->plan->users++;
    copy->text_seed = sampler->text_seed;
    copy->prompt_length = sampler->prompt_length;
#define LK_COPIED(array) &&LK_COPY(copy->array, sampler->array)
    /* Rewinding brings tokens back into the window, so the counts need room for all that they know.
     */
    if (LK_RESERVE(copy->counts.seen, sampler->counts.places.count) LK_SAMPLER_ARRAYS(LK_COPIED))
        return copy;
    lk_sampler_free(copy);
    return NULL;
}

/* A prompt counts only in `more`: it has no mu, and few of its tokens are new to the counts. */
static lk_status reserve(lk_sampler *sampler, size_t more, size_t more_drawn) {
    const lk_plan *plan = sampler->plan;
    if (more > LK_MAX_HISTORY - sampler->tokens.count) return LK_BAD_ARGUMENT;
    size_t count = sampler->tokens.count + more;
    bool ok = LK_RESERVE(sampler->tokens, count) &&
              (!plan->has_mu || LK_RESERVE(sampler->mus, sampler->mus.count + more_drawn)) &&
              (!has_repeat_states(plan) || LK_RESERVE(sampler->repeat_states, count)) &&
              (!plan->has_penalties || lk_token_counts_reserve(&sampler->counts, more_drawn)) &&
              (!plan->tracks_repeats || lk_repeats_reserve(&sampler->repeats, count));
    return ok ? LK_OK : LK_NO_MEMORY;
}

lk_status lk_sampler_reserve(lk_sampler *sampler, size_t count) {
    return sampler ? reserve(sampler, count, count) : LK_BAD_ARGUMENT;
}

/* With 1, the last token enters the penalty window and the oldest leaves; with -1, the reverse. */
static void slide_window(lk_sampler *sampler, int change) {
    const lk_sampler_config *config = &sampler->plan->config;
    int64_t last = (int64_t)sampler->tokens.count - 1, prompt = (int64_t)sampler->prompt_length;
    int64_t places[] = {last, config->penalty_window < 0 ? -1 : last - config->penalty_window};
    for (int i = 0; i < 2; i++, change = -change)
        if (places[i] >= (config->penalize_prompt ? 0 : prompt))
            lk_token_counts_change(&sampler->counts, sampler->tokens.items[places[i]], change,
                                   places[i] >= prompt || !config->prompt_repetition_only);
}

static lk_repeat_state next_repeat_state(const lk_sampler *sampler, uint32_t token) {
    const lk_plan *plan = sampler->plan;
    const lk_repeats *repeats = &sampler->repeats;
    lk_repeat_state repeat = lk_sampler_repeat_state(sampler);
    if (plan->tracks_repeats && plan->has_dry)
        repeat.dry_state = lk_repeats_follow(repeats, repeat.dry_state, token, plan->dry_reach);
    if (plan->config.no_repeat_ngram_size)
        repeat.ngram_state = lk_repeats_follow(repeats, repeat.ngram_state, token,
                                               plan->config.no_repeat_ngram_size - 1);
    const lk_phrase_table *table = &plan->breakers;
    int32_t end = (int32_t)sampler->tokens.count;
    for (size_t i = lk_first_phrase(table->phrases.items, table->phrases.count, token);
         i < table->phrases.count; i++) {
        lk_phrase phrase = table->phrases.items[i];
        if (phrase.key != token) break;
        if (end - (int32_t)phrase.length >= repeat.breaker_start &&
            lk_history_ends_with(sampler, 0, table->ids.items + phrase.start, phrase.length)) {
            repeat.breaker_start = end - (int32_t)phrase.length;
            repeat.breaker_end = end;
        }
    }
    return repeat;
}

static void append(lk_sampler *sampler, uint32_t token) {
    const lk_plan *plan = sampler->plan;
    LK_PUSH(sampler->tokens) = token;
    if (plan->has_penalties) slide_window(sampler, 1);
    if (plan->tracks_repeats) lk_repeats_append(&sampler->repeats, token);
    if (has_repeat_states(plan)) {
        lk_repeat_state repeat = next_repeat_state(sampler, token);
        LK_PUSH(sampler->repeat_states) = repeat;
    }
}

void lk_sampler_record(lk_sampler *sampler, uint32_t token, double mu) {
    append(sampler, token);
    if (sampler->plan->has_mu) LK_PUSH(sampler->mus) = mu;
}

double lk_sampler_mu(const lk_sampler *sampler) {
    return sampler->mus.count ? LK_LAST(sampler->mus) : lk_first_mu(&sampler->plan->config);
}

lk_status lk_sampler_accept(lk_sampler *sampler, uint32_t token, const double *mu) {
    if (!sampler || token >= LK_MAX_VOCABULARY || (mu && !isfinite(*mu))) return LK_BAD_ARGUMENT;
    lk_status status = lk_sampler_reserve(sampler, 1);
    if (status == LK_OK) lk_sampler_record(sampler, token, mu ? *mu : lk_sampler_mu(sampler));
    return status;
}

lk_status lk_sampler_rewind(lk_sampler *sampler, size_t count) {
    if (!sampler || count > lk_sampler_step(sampler)) return LK_BAD_ARGUMENT;
    const lk_plan *plan = sampler->plan;
    for (; count; count--, sampler->tokens.count--) {
        if (plan->has_penalties) slide_window(sampler, -1);
        if (plan->tracks_repeats) lk_repeats_drop_last(&sampler->repeats, LK_LAST(sampler->tokens));
        sampler->repeat_states.count -= has_repeat_states(plan);
        sampler->mus.count -= plan->has_mu;
    }
    return LK_OK;
}

lk_status lk_sampler_reset(lk_sampler *sampler, uint64_t seed, lk_ids prompt) {
    if (!sampler || (prompt.count && !prompt.ids)) return LK_BAD_ARGUMENT;
    lk_sampler fresh = {.plan = sampler->plan,
                        .prompt_length = prompt.count,
                        .scratch = sampler->scratch,
                        .scratch_size = sampler->scratch_size};
    lk_status status = reserve(&fresh, prompt.count, 0);
    for (size_t i = 0; status == LK_OK && i < prompt.count; i++) {
        status =
            prompt.ids[i] < LK_MAX_VOCABULARY ? lk_sampler_reserve(&fresh, 1) : LK_BAD_ARGUMENT;
        if (status == LK_OK) append(&fresh, prompt.ids[i]);
    }
    if (status == LK_OK)
        fresh.text_seed =
            lk_fold_prompt(seed, prompt.ids, fresh.plan->config.shared_noise ? 0 : prompt.count);
    free_history(status == LK_OK ? sampler : &fresh);
    if (status == LK_OK) *sampler = fresh;
    return status;
}

lk_history lk_sampler_history(const lk_sampler *sampler) {
    const uint32_t *tokens = sampler->tokens.items;
    return (lk_history){{tokens, sampler->prompt_length},
                        {tokens ? tokens + sampler->prompt_length : NULL, lk_sampler_step(sampler)},
                        sampler->mus.items};
}

lk_chain_kind lk_sampler_kind(const lk_sampler *sampler) { return sampler->plan->kind; }
