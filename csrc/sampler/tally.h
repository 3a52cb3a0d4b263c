/* How often each token is in the penalty window. */
#pragma once

#include "index.h"

typedef struct lk_seen {
    uint32_t token;
    int32_t times;   /* for the repetition penalty */
    int32_t counted; /* for the frequency and presence penalties */
} lk_seen;

typedef struct lk_tally {
    LK_ARRAY(lk_seen) seen;   /* the tokens in the window, in no order */
    lk_index known;           /* all that ever were */
    LK_ARRAY(int32_t) places; /* in `seen`, for each known token; -1 if it is not there */
} lk_tally;

#define LK_TALLY_ARRAYS(X, tally)                                                                  \
    X(tally.seen) X(tally.known.entries) X(tally.known.buckets) X(tally.places)

bool lk_tally_reserve(lk_tally *tally, size_t more);
/* `change` is 1 or -1. */
void lk_tally_change(lk_tally *tally, uint32_t token, int change, bool counted);
