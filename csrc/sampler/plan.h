/* A sampler's config, checked and made ready for use. It never changes, so copies share it. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "array.h"
#include "contract/stages.h"

typedef LK_ARRAY(uint64_t) lk_id_set;

static inline bool lk_set_has(const lk_id_set *set, uint32_t id) {
    return lk_has_id(set->items, set->count, id);
}

typedef struct lk_phrase_table {
    LK_ARRAY(lk_phrase) phrases; /* by key */
    LK_ARRAY(uint32_t) ids;
} lk_phrase_table;

typedef struct lk_plan {
    _Atomic size_t users;
    lk_sampler_config config; /* its pointers are not used, except for the mask's */
    /* The stages that are on. The first `early_count` are penalties, applied before the scan. */
    lk_stage stages[LK_STAGE_COUNT];
    int stage_count, early_count, leading_count;
    lk_chain_kind kind;
    bool has_penalties, has_dry, tracks_repeats, has_mu;
    int64_t dry_reach;   /* longer repeats cost no more */
    int64_t greatest_id; /* of those that must exist in the row; -1 if none */
    const char *greatest_id_setting;

    LK_ARRAY(lk_bias) biases; /* with the bans of one token */
    LK_ARRAY(char) mask;
    LK_ARRAY(uint32_t) end_tokens;
    lk_id_set penalty_exempt, xtc_exempt, dry_exempt;
    lk_phrase_table banned, breakers;
} lk_plan;

lk_status lk_plan_new(const lk_sampler_config *config, lk_plan **plan, char error[LK_ERROR_SIZE]);
void lk_plan_release(lk_plan *plan);

/* order.c: fills the stages, their counts and the kind. */
lk_status lk_plan_order(lk_plan *plan, char error[LK_ERROR_SIZE]);
