/* A sampler on the device. The kernels recount its history at each draw, so that is all its state,
 * and a rewind only lowers `length`. */
#pragma once

#include "contract/stages.h"

typedef struct lk_span {
    uint32_t start, count; /* in bytes from the slot's start, and in items */
} lk_span;

typedef struct lk_phrase_spans {
    lk_span phrases, ids;
} lk_phrase_spans;

/* Stages in order, in four bits each from the lowest up. 0 ends them. */
typedef uint64_t lk_order;

LK_INLINE lk_order lk_order_before(lk_stage stage, lk_order rest) {
    return rest << 4 | (stage + 1);
}
LK_INLINE lk_stage lk_first_stage(lk_order order) { return (lk_stage)((order & 15) - 1); }

/* It is followed by `capacity` tokens, then by the mu after each if it has one, and then by the
 * lists. */
typedef struct lk_slot {
    int32_t length;   /* the prompt included */
    int32_t capacity; /* 0 if the slot is free */
    int32_t prompt_length, dry_reach, longest_breaker;
    bool has_penalties, has_dry, has_mu;
    bool needs_marks;  /* it may move, ban or drop single tokens */
    bool rules_out;    /* it has bans that depend on the history */
    uint64_t plan[21]; /* for a plain draw, as lk_cuda_plan_slot works it out */
    uint64_t text_seed;
    lk_order early_order, order; /* the penalties before the cuts, and the rest */
    lk_sampler_config config;    /* its pointers are the host's */
    lk_span mask, biases, penalty_exempt, xtc_exempt, dry_exempt, end_tokens;
    lk_phrase_spans banned, breakers;
} lk_slot;

LK_INLINE size_t lk_token_offset(int64_t place) { return sizeof(lk_slot) + 4 * (size_t)place; }

LK_INLINE size_t lk_mu_offset(int64_t capacity, int64_t place) {
    return lk_token_offset(capacity + capacity % 2) + 8 * (size_t)place;
}
