/* Sorting and selecting by the contract's order, in linear time. */
#pragma once

#include "row.h"

/* Every token ranks before it. */
#define LK_NO_TOKEN ((lk_shard_token){-1, -INFINITY, 0})

/* A token in the form that other shards can rank. */
LK_INLINE lk_shard_token lk_to_shard_token(const lk_row *row, lk_token token) {
    return (lk_shard_token){token.id, token.y, row->cap > 0 ? lk_row_x(row, token.id) : 0};
}

LK_INLINE bool lk_shard_token_before(lk_shard_token a, lk_shard_token b) {
    return a.y != b.y ? a.y > b.y : a.x != b.x ? a.x > b.x : a.id < b.id;
}

/* The limit may be a token of another shard. */
LK_INLINE bool lk_ranks_before_limit(const lk_row *row, lk_token token, lk_shard_token limit) {
    return token.y != limit.y ? token.y > limit.y
                              : lk_shard_token_before(lk_to_shard_token(row, token), limit);
}

/* Sorts the scratch's list (y and ids) into its `ranked` array. */
void lk_rank_list(const lk_row *row, size_t count);

/* The same for only the tokens that do not rank after `last`. Returns how many they are. */
size_t lk_rank_through(const lk_row *row, size_t count, lk_token last);

typedef struct lk_crossing {
    lk_token token;
    double before, through; /* the weight ranked before it, and with it */
} lk_crossing;

/* The first token of the scratch's list, in rank order, whose cumulative weight reaches `target`,
 * or else the last of nonzero weight. Without `weights` each token counts 1. `count` is above 0. */
lk_crossing lk_find_crossing(const lk_row *row, size_t count, const double *weights, double target);
