/* The tokens that have survived the cuts so far.
 *
 * A pool starts *dense*: all of the row from a floor up, with nothing listed. A cut that needs the
 * survivors one by one lists them, with exact y, in the scratch's ids and y. */
#pragma once

#include "rank.h"

typedef struct lk_pool {
    lk_row *row;
    double best;        /* the survivors' greatest y */
    double temperature; /* the one applied so far */
    bool listed;
    size_t count;
    /* While dense. A top-p cut on the whole row is put off: most draws need only test their winner
     * against it. */
    double floor;
    double top_p, top_p_temperature;
} lk_pool;

static inline lk_pool lk_pool_of(lk_row *row) {
    return (lk_pool){
        .row = row, .best = row->best, .temperature = 1, .floor = -INFINITY, .top_p = 1};
}

static inline bool lk_pool_is_whole(const lk_pool *pool) {
    return !pool->listed && pool->floor == -INFINITY && pool->top_p == 1;
}

/* Only if the row has changed since the scan, or a late penalty has overflowed. */
static inline bool lk_pool_is_empty(const lk_pool *pool) { return pool->listed && !pool->count; }

void lk_pool_list(lk_pool *pool);

void lk_pool_top_k(lk_pool *pool, size_t k);
void lk_pool_top_p(lk_pool *pool, double top_p);
void lk_pool_floor(lk_pool *pool, double floor);

/* The first survivor, in rank order, whose cumulative weight exceeds this share of the total. */
lk_token lk_pool_quantile(lk_pool pool, double share);

/* After a change to the listed y. */
void lk_pool_find_best(lk_pool *pool);

/* These three leave a whole row as it is, and may list any other pool. */
/* Exact. Of a listed pool, it leaves the weights in the scratch. */
lk_mass lk_pool_mass(lk_pool *pool);
lk_moments lk_pool_moments(lk_pool *pool);
/* Puts up to k of the best in the scratch's `ranked`, and returns how many. */
size_t lk_pool_peek(lk_pool *pool, size_t k);
