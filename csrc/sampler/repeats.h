/* What has followed each ending of the history before: a suffix automaton that can step back.
 *
 * A state stands for the runs of tokens that end at the same places, `length` being the longest.
 * Its edges are the tokens that have followed them, and its link leads to the next shorter endings.
 * So the tokens that would extend a repeat are found without looking at the history. */
#pragma once

#include "index.h"

typedef struct lk_state {
    int32_t length, link;
    int32_t first_edge; /* -1 if none */
} lk_state;

/* Edge n leaves the state, and has the token, of pair n in the index. */
typedef struct lk_edge {
    int32_t target, sibling;
} lk_edge;

/* What appending one token did. */
typedef struct lk_undo {
    int32_t edges_before;
    int32_t whole;             /* the state of the whole history since */
    int32_t split, split_from; /* the state that was split, or -1, and the state that led to it */
} lk_undo;

typedef struct lk_repeats {
    LK_ARRAY(lk_state) states; /* 0 is the empty run */
    LK_ARRAY(lk_edge) edges;
    lk_index index;
    LK_ARRAY(lk_undo) undos;
} lk_repeats;

#define LK_REPEATS_ARRAYS(X, repeats)                                                              \
    X(repeats.states)                                                                              \
    X(repeats.edges) X(repeats.index.entries) X(repeats.index.buckets) X(repeats.undos)

bool lk_repeats_reserve(lk_repeats *repeats, size_t tokens);
void lk_repeats_append(lk_repeats *repeats, uint32_t token);
void lk_repeats_drop_last(lk_repeats *repeats, uint32_t token);

/* The state of the last `length` tokens, given what it was before `token` was appended. */
int32_t lk_repeats_follow(const lk_repeats *repeats, int32_t state, uint32_t token, int64_t length);

static inline int32_t lk_edge_from(const lk_repeats *repeats, int32_t state, uint32_t token) {
    return lk_index_find(&repeats->index, (uint32_t)state, token);
}

static inline uint32_t lk_edge_token(const lk_repeats *repeats, int32_t edge) {
    return repeats->index.entries.items[edge].second;
}

#define LK_FOR_EDGES(edge, repeats, state)                                                         \
    for (int32_t edge = (repeats)->states.items[state].first_edge; edge >= 0;                      \
         edge = (repeats)->edges.items[edge].sibling)
