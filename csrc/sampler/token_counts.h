/* How often each token is in the penalty window. */
#pragma once

#include "index.h"

typedef struct lk_seen {
    uint32_t token;
    int32_t times;   /* for the repetition penalty */
    int32_t counted; /* for the frequency and presence penalties */
} lk_seen;

typedef struct lk_token_counts {
    LK_ARRAY(lk_seen) seen;   /* the tokens in the window, in no order */
    lk_index known;           /* all that ever were */
    LK_ARRAY(int32_t) places; /* in `seen`, for each known token; -1 if it is not there */
} lk_token_counts;

#define LK_TOKEN_COUNTS_ARRAYS(X, counts)                                                          \
    X(counts.seen) X(counts.known.entries) X(counts.known.buckets) X(counts.places)

bool lk_token_counts_reserve(lk_token_counts *counts, size_t more);
/* `change` is 1 or -1. */
void lk_token_counts_change(lk_token_counts *counts, uint32_t token, int change, bool counted);
