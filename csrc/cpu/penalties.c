#include "penalties.h"

#include "sampler/sampler.h"

/* The logits to penalise: the row's, or the survivors' if `candidates` is set. */
typedef struct target {
    lk_row *row;
    const lk_candidates *candidates;
    double scale; /* of offsets: the candidates' y are still to be divided by its temperature */
} target;

/* Each listed token's place, in scratch that is free between cuts. */
LK_INLINE int32_t *places_of(const lk_row *row) { return (int32_t *)row->scratch.keys; }

LK_INLINE double *logit_of(target where, uint32_t id) {
    lk_row *row = where.row;
    if (!where.candidates) return lk_row_adjust(row, id);
    if ((int32_t)id < row->begin || (int32_t)id >= row->end) return NULL;
    size_t place = (uint32_t)places_of(row)[id];
    bool listed = place < where.candidates->count && row->scratch.ids[place] == (int32_t)id;
    return listed ? &row->scratch.y[place] : NULL;
}

LK_INLINE void apply_penalties(target where) {
    const lk_sampler *sampler = where.row->sampler;
    const lk_plan *plan = sampler->plan;
    const lk_penalties penalties = lk_penalties_of(&plan->config);
    const double zero = where.row->zero;
    for (size_t i = 0; i < sampler->counts.seen.count; i++) {
        lk_seen seen = sampler->counts.seen.items[i];
        double *y =
            lk_set_has(&plan->penalty_exempt, seen.token) ? NULL : logit_of(where, seen.token);
        if (y && *y != -INFINITY) *y = lk_penalised(*y, penalties, seen.counted, zero, where.scale);
    }
}

static double dry_penalty(target where, int64_t length) {
    return lk_dry_penalty(&where.row->sampler->plan->config, length) * where.scale;
}

static void subtract_dry(target where, uint32_t id, double penalty) {
    double *y = lk_set_has(&where.row->sampler->plan->dry_exempt, id) ? NULL : logit_of(where, id);
    if (y) *y -= penalty;
}

/* From the longest ending down, a token counts where it first appears. */
static void dry_from_repeats(target where, int64_t longest) {
    const lk_sampler *sampler = where.row->sampler;
    const lk_repeats *repeats = &sampler->repeats;
    const lk_state *states = repeats->states.items;
    for (int32_t state = lk_sampler_repeat_state(sampler).dry_state, longer = -1;
         states[state].length >= sampler->plan->config.dry_allowed_length;
         longer = state, state = states[state].link) {
        double penalty = NAN;
        LK_FOR_EDGES(edge, repeats, state) {
            uint32_t id = lk_edge_token(repeats, edge);
            if (longer >= 0 && lk_edge_from(repeats, longer, id) >= 0) continue;
            if (isnan(penalty))
                penalty = dry_penalty(where, states[state].length < longest ? states[state].length
                                                                            : longest);
            subtract_dry(where, id, penalty);
        }
    }
}

static void dry_from_window(target where, int64_t start, int64_t longest) {
    const lk_row *row = where.row;
    const uint32_t *tokens = row->sampler->tokens.items;
    const int64_t last = (int64_t)row->sampler->tokens.count - 1;
    /* The tokens found, each with the length of its longest repeat as its index. */
    lk_token *found = row->scratch.ranked;
    uint32_t *places = (uint32_t *)row->scratch.spare, count = 0;
    for (int64_t at = last - 1; at >= start; at--) {
        if (tokens[at] != tokens[last]) continue;
        int32_t id = (int32_t)tokens[at + 1];
        if (id < row->begin || id >= row->end) continue;
        if (places[id] >= count || found[places[id]].id != id)
            found[places[id] = count++] = (lk_token){0, id, 0};
        int32_t *best = &found[places[id]].index, length = 1;
        if (*best == longest) continue;
        while (length < longest && at - length >= start &&
               tokens[at - length] == tokens[last - length])
            length++;
        if (length > *best) *best = length;
    }
    for (uint32_t i = 0; i < count; i++)
        if (found[i].index >= row->sampler->plan->config.dry_allowed_length)
            subtract_dry(where, (uint32_t)found[i].id, dry_penalty(where, found[i].index));
}

static void apply_dry(target where) {
    const lk_sampler *sampler = where.row->sampler;
    const lk_plan *plan = sampler->plan;
    int64_t end = (int64_t)sampler->tokens.count, window = plan->config.dry_window;
    int64_t start = window < 0 || window > end ? 0 : end - window;
    lk_repeat_state repeat = lk_sampler_repeat_state(sampler);
    int64_t longest = end - (repeat.breaker_start >= start ? repeat.breaker_end : start);
    if (longest > plan->dry_reach) longest = plan->dry_reach;
    if (longest < plan->config.dry_allowed_length) return;
    if (plan->tracks_repeats && start == 0)
        dry_from_repeats(where, longest);
    else
        dry_from_window(where, start, longest);
}

LK_INLINE void penalise(target where, lk_stage stage) {
    if (stage == LK_STAGE_penalties)
        apply_penalties(where);
    else
        apply_dry(where);
}

static void apply_bans(lk_row *row) {
    const lk_sampler *sampler = row->sampler;
    const lk_plan *plan = sampler->plan;
    const lk_phrase_table *table = &plan->banned;
    if ((int64_t)lk_sampler_step(sampler) < plan->config.min_tokens)
        for (size_t i = 0; i < plan->end_tokens.count; i++)
            lk_row_ban(row, plan->end_tokens.items[i]);
    if (!sampler->tokens.count) return;
    if (plan->config.no_repeat_ngram_size) {
        LK_FOR_EDGES(edge, &sampler->repeats, lk_sampler_repeat_state(sampler).ngram_state) {
            lk_row_ban(row, lk_edge_token(&sampler->repeats, edge));
        }
    }
    uint32_t last = LK_LAST(sampler->tokens);
    size_t start = plan->config.ban_in_prompt ? 0 : sampler->prompt_length;
    for (size_t i = lk_first_phrase(table->phrases.items, table->phrases.count, last);
         i < table->phrases.count; i++) {
        lk_phrase phrase = table->phrases.items[i];
        if (phrase.key != last) break;
        const uint32_t *ids = table->ids.items + phrase.start;
        if (lk_history_ends_with(sampler, start, ids, phrase.length - 1))
            lk_row_ban(row, ids[phrase.length - 1]);
    }
}

void lk_apply_history(lk_row *row) {
    const lk_plan *plan = row->sampler->plan;
    lk_row_bias(row, plan->biases.items, plan->biases.count);
    for (int i = 0; i < plan->early_count && i < row->stage_limit; i++)
        penalise((target){row, NULL, row->unit}, plan->stages[i]);
    apply_bans(row);
}

void lk_penalise_candidates(lk_candidates *candidates, lk_stage stage) {
    lk_row *row = candidates->row;
    lk_candidates_list(candidates);
    for (size_t i = 0; i < candidates->count; i++) places_of(row)[row->scratch.ids[i]] = (int32_t)i;
    penalise((target){row, candidates, candidates->temperature}, stage);
    /* Overflows can meet as inf - inf, which refuses the row: the floor would only drop it. */
    for (size_t i = 0; i < candidates->count; i++)
        if (isnan(row->scratch.y[i])) candidates->count = 0;
    lk_candidates_floor(candidates, -DBL_MAX);
    lk_candidates_find_best(candidates);
}
