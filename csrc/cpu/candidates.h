/* The tokens that have survived the cuts so far.
 *
 * Candidates start *dense*: all of the row from a floor up, with nothing listed. A cut that needs
 * the survivors one by one lists them, with exact y, in the scratch's ids and y. */
#pragma once

#include "rank.h"

typedef struct lk_candidates {
    lk_row *row;
    double best;        /* the survivors' greatest y */
    double temperature; /* the one applied so far */
    bool listed;
    size_t count;
    /* While dense. A top-p cut on the whole row is put off: most draws need only test their winner
     * against it. */
    double floor;
    double top_p, top_p_temperature;
} lk_candidates;

static inline lk_candidates lk_candidates_of(lk_row *row) {
    return (lk_candidates){
        .row = row, .best = row->best, .temperature = 1, .floor = -INFINITY, .top_p = 1};
}

static inline bool lk_candidates_is_whole(const lk_candidates *candidates) {
    return !candidates->listed && candidates->floor == -INFINITY && candidates->top_p == 1;
}

/* Only if the row has changed since the scan, or a late penalty has overflowed. */
static inline bool lk_candidates_is_empty(const lk_candidates *candidates) {
    return candidates->listed && !candidates->count;
}

void lk_candidates_list(lk_candidates *candidates);

void lk_candidates_top_k(lk_candidates *candidates, size_t k);
void lk_candidates_top_p(lk_candidates *candidates, double top_p);
void lk_candidates_floor(lk_candidates *candidates, double floor);

/* The first survivor, in rank order, whose cumulative weight exceeds this share of the total. */
lk_token lk_candidates_quantile(lk_candidates candidates, double share);

/* After a change to the listed y. */
void lk_candidates_find_best(lk_candidates *candidates);

/* These leave a whole row as it is, and may list any other candidates. */
/* Exact. Of listed candidates, it leaves the weights in the scratch. */
lk_mass lk_candidates_mass(lk_candidates *candidates);
double lk_candidates_total(lk_candidates *candidates);
size_t lk_candidates_count(lk_candidates *candidates);
lk_moments lk_candidates_moments(lk_candidates *candidates);
/* Puts up to k of the best in the scratch's `ranked`, and returns how many. */
size_t lk_candidates_peek(lk_candidates *candidates, size_t k);
