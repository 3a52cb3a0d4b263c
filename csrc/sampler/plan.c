#include "plan.h"

#include <inttypes.h>
#include <math.h>

#include "common/errors.h"

/* llama.cpp stops DRY's exponent where a float would overflow. */
#define DRY_LOG_LIMIT 88.7228391
/* Up to this many tokens, looking through DRY's window is quicker than tracking its repeats. */
#define SHORT_WINDOW 512

static lk_status note_ids(lk_plan *plan, lk_ids list, const char *name, char *error) {
    if (list.count && !list.ids) return lk_set_error(error, "%s is NULL", name);
    for (size_t i = 0; i < list.count; i++) {
        if (list.ids[i] >= LK_MAX_VOCABULARY)
            return lk_set_error(error, "%s ids must be in [0, %d), got %" PRIu32, name,
                                LK_MAX_VOCABULARY, list.ids[i]);
        if (list.ids[i] <= plan->greatest_id) continue;
        plan->greatest_id = list.ids[i];
        plan->greatest_id_setting = name;
    }
    return LK_OK;
}

static lk_status note_phrases(lk_plan *plan, lk_phrases list, const char *name, char *error) {
    if (list.count && !list.phrases) return lk_set_error(error, "%s is NULL", name);
    size_t total = 0;
    for (size_t i = 0; i < list.count; i++) {
        if (!list.phrases[i].count) return lk_set_error(error, "%s[%zu] is empty", name, i);
        if ((total += list.phrases[i].count) > LK_MAX_HISTORY)
            return lk_set_error(error, "%s must hold at most %d tokens", name, LK_MAX_HISTORY);
        if (note_ids(plan, list.phrases[i], name, error)) return LK_BAD_ARGUMENT;
    }
    return LK_OK;
}

static lk_status check_config(lk_plan *plan, char *error) {
    const lk_sampler_config *config = &plan->config;
    const lk_mask *mask = &config->mask;
    if (lk_check_settings(&config->settings, error)) return LK_BAD_ARGUMENT;
#define LK_CHECK(...) LK_CHECK_SETTING(config, error, __VA_ARGS__)
    LK_SAMPLER_SETTINGS(LK_CHECK)
    if (config->mirostat && config->adaptive_target >= 0)
        return lk_set_error(error, "mirostat and adaptive_target both make the draw: choose one");
    if (config->min_tokens && !config->end_tokens.count)
        return lk_set_error(error, "min_tokens needs end_tokens, the ids to hold back");
    if (config->final_logprobs && config->logprobs < 0)
        return lk_set_error(error, "final_logprobs needs logprobs");
    if (mask->kind != LK_MASK_NONE &&
        (!mask->layout.data || mask->length < 1 || mask->length > LK_MAX_VOCABULARY))
        return lk_set_error(error, "mask must have 1 to %d entries", LK_MAX_VOCABULARY);
    if (lk_check_biases(config->biases, (int64_t)config->bias_count, LK_MAX_VOCABULARY, error))
        return LK_BAD_ARGUMENT;
    for (size_t i = 0; i < config->bias_count; i++)
        note_ids(plan, (lk_ids){&(uint32_t){(uint32_t)config->biases[i].id}, 1}, "logit_bias",
                 error);
    bool bad = note_ids(plan, config->penalty_exempt, "penalty_exempt", error) ||
               note_ids(plan, config->xtc_exempt, "xtc_exempt", error) ||
               note_ids(plan, config->end_tokens, "end_tokens", error) ||
               note_phrases(plan, config->banned_sequences, "banned_sequences", error) ||
               note_phrases(plan, config->dry_breakers, "dry_breakers", error);
    return bad ? LK_BAD_ARGUMENT : LK_OK;
}

static bool add_to_set(lk_id_set *set, lk_ids list) {
    for (size_t i = 0; i < list.count; i++) {
        size_t word = list.ids[i] >> 6;
        if (!LK_RESERVE(*set, word + 1)) return false;
        while (set->count <= word) LK_PUSH(*set) = 0;
        set->items[word] |= (uint64_t)1 << (list.ids[i] & 63);
    }
    return true;
}

static bool add_bias(lk_plan *plan, lk_bias bias) {
    if (!LK_RESERVE(plan->biases, plan->biases.count + 1)) return false;
    LK_PUSH(plan->biases) = bias;
    return true;
}

static bool add_phrase(lk_phrase_table *table, lk_ids phrase, size_t key_place) {
    if (!LK_RESERVE(table->phrases, table->phrases.count + 1) ||
        !LK_RESERVE(table->ids, table->ids.count + phrase.count))
        return false;
    LK_PUSH(table->phrases) =
        (lk_phrase){phrase.ids[key_place], (uint32_t)table->ids.count, (uint32_t)phrase.count};
    for (size_t i = 0; i < phrase.count; i++) LK_PUSH(table->ids) = phrase.ids[i];
    return true;
}

static int by_key(const void *a, const void *b) {
    const lk_phrase *left = a, *right = b;
    return left->key != right->key ? (left->key > right->key) - (left->key < right->key)
                                   : (left->start > right->start) - (left->start < right->start);
}

static void sort_table(lk_phrase_table *table) {
    if (table->phrases.count)
        qsort(table->phrases.items, table->phrases.count, sizeof(lk_phrase), by_key);
}

static bool copy_lists(lk_plan *plan) {
    lk_sampler_config *config = &plan->config;
    bool ok = add_to_set(&plan->penalty_exempt, config->penalty_exempt) &&
              add_to_set(&plan->xtc_exempt, config->xtc_exempt) &&
              LK_RESERVE(plan->end_tokens, config->end_tokens.count);
    for (size_t i = 0; ok && i < config->end_tokens.count; i++)
        LK_PUSH(plan->end_tokens) = config->end_tokens.ids[i];
    for (size_t i = 0; ok && i < config->bias_count; i++) ok = add_bias(plan, config->biases[i]);
    for (size_t i = 0; ok && i < config->banned_sequences.count; i++) {
        lk_ids phrase = config->banned_sequences.phrases[i];
        ok = phrase.count == 1 ? add_bias(plan, (lk_bias){phrase.ids[0], -INFINITY})
                               : add_phrase(&plan->banned, phrase, phrase.count - 2);
    }
    for (size_t i = 0; ok && i < config->dry_breakers.count; i++) {
        lk_ids phrase = config->dry_breakers.phrases[i];
        ok = add_phrase(&plan->breakers, phrase, phrase.count - 1) &&
             (phrase.count > 1 || add_to_set(&plan->dry_exempt, phrase));
    }
    sort_table(&plan->banned);
    sort_table(&plan->breakers);
    if (!ok || config->mask.kind == LK_MASK_NONE) return ok;
    size_t size = (size_t)config->mask.length * (config->mask.kind == LK_MASK_BITS ? 4 : 1);
    if (!LK_RESERVE(plan->mask, size)) return false;
    config->mask.layout =
        (lk_layout){memcpy(plan->mask.items, config->mask.layout.data, size), 0, NULL};
    return true;
}

static void find_what_is_on(lk_plan *plan) {
    const lk_sampler_config *config = &plan->config;
    plan->has_penalties =
        config->penalty_window && (config->repetition_penalty != 1 ||
                                   config->frequency_penalty != 0 || config->presence_penalty != 0);
    plan->has_dry = config->dry_multiplier > 0 && config->dry_window;
    plan->tracks_repeats =
        config->no_repeat_ngram_size ||
        (plan->has_dry && (config->dry_window < 0 || config->dry_window > SHORT_WINDOW));
    plan->has_mu = config->mirostat || config->adaptive_target >= 0;
    double exponent = config->dry_base > 1 ? DRY_LOG_LIMIT / log(config->dry_base) : 0;
    plan->dry_reach = config->dry_allowed_length + (int64_t)fmin(exponent, LK_MAX_HISTORY);
}

lk_status lk_plan_new(const lk_sampler_config *config, lk_plan **out, char error[LK_ERROR_SIZE]) {
    if (!config || config->size != sizeof *config)
        return lk_set_error(error, "config.size is not its sizeof: use lk_default_sampler_config");
    lk_plan *plan = calloc(1, sizeof *plan);
    if (!plan) return LK_NO_MEMORY;
    plan->users = 1;
    plan->config = *config;
    plan->greatest_id = -1;
    lk_status status = check_config(plan, error);
    if (status == LK_OK) {
        find_what_is_on(plan);
        status = lk_plan_order(plan, error);
    }
    if (status == LK_OK && !copy_lists(plan)) status = LK_NO_MEMORY;
    if (status == LK_OK)
        *out = plan;
    else
        lk_plan_release(plan);
    return status;
}

void lk_plan_release(lk_plan *plan) {
    if (--plan->users) return;
    void *owned[] = {plan->biases.items,           plan->mask.items,
                     plan->end_tokens.items,       plan->penalty_exempt.items,
                     plan->xtc_exempt.items,       plan->dry_exempt.items,
                     plan->banned.phrases.items,   plan->banned.ids.items,
                     plan->breakers.phrases.items, plan->breakers.ids.items};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
    free(plan);
}
