#include "pool.h"

#include "mass.h"

/* Lists the `collected` dense tokens and the sparse ones, from `floor` up. */
static void list_collected(lk_pool *pool, size_t collected, double floor) {
    const lk_row *row = pool->row;
    const lk_scratch *scratch = &row->scratch;
    double *y = scratch->y;
    int32_t *ids = scratch->ids;
    lk_row_values(row, scratch->keys, ids, collected, y);
    floor = lk_greater(floor, -DBL_MAX);
    /* Rounded keys and floors let a few extra tokens in, and so does a row that has changed. */
    size_t count = collected;
    lk_interval range = row->vector->range(y, collected);
    if (!row->exact_keys || range.low < floor || range.high > pool->best) {
        count = 0;
        for (size_t i = 0; i < collected; i++) {
            double value = y[i];
            y[count] = value;
            ids[count] = ids[i];
            count += (value >= floor) & (value <= pool->best);
        }
    }
    for (size_t i = 0; i < row->sparse_count; i++) {
        y[count] = scratch->sparse_y[i];
        ids[count] = scratch->sparse_ids[i];
        count += y[count] >= floor;
    }
    pool->count = count;
    pool->listed = true;
}

static void list_from(lk_pool *pool, double floor) {
    const lk_row *row = pool->row;
    list_collected(pool, row->vector->collect(row, lk_row_key_floor(row, floor), SIZE_MAX), floor);
}

/* Keeps the listed tokens that do not rank after `last`. */
static void keep_through(lk_pool *pool, lk_token last) {
    double *y = pool->row->scratch.y;
    int32_t *ids = pool->row->scratch.ids;
    size_t count = 0;
    for (size_t i = 0; i < pool->count; i++) {
        lk_token token = {y[i], ids[i], 0};
        y[count] = token.y;
        ids[count] = token.id;
        count += !lk_ranks_before(pool->row, last, token);
    }
    pool->count = count;
}

static lk_mass weigh_list(const lk_pool *pool, double temperature) {
    const lk_scratch *scratch = &pool->row->scratch;
    return pool->row->vector->weigh(scratch->y, pool->count,
                                    (lk_weighing){pool->best, temperature, -INFINITY},
                                    scratch->weights);
}

static lk_crossing cross(const lk_pool *pool, double target) {
    if (!pool->count) return (lk_crossing){{-INFINITY, -1, 0}, 0, 0};
    return lk_find_crossing(pool->row, pool->count, pool->row->scratch.weights, target);
}

typedef struct share {
    double fraction, temperature;
    bool exceed; /* the cumulative weight must exceed the share, not just reach it */
} share;

static double share_of(share wanted, double total) {
    return wanted.exceed ? nextafter(wanted.fraction * total, INFINITY) : wanted.fraction * total;
}

static lk_token cross_list(const lk_pool *pool, share wanted) {
    return cross(pool, share_of(wanted, weigh_list(pool, wanted.temperature).total)).token;
}

/* The token at which a share of the whole row's weight is crossed, or the last from the pool's
 * floor up. Lists a little more than the tokens up to it. */
static lk_token cross_row(lk_pool *pool, share wanted) {
    static const double depths[] = {3, 6, 8, 10, 12, 14, 17, 22, LK_WEIGHT_REACH};
    lk_estimate whole = lk_row_mass(pool->row, wanted.temperature, 1e-3);
    double listed = 0;
    bool more = true;
    for (size_t step = 0;;) {
        double low = share_of(wanted, whole.mass.total - whole.error);
        while (more && (step == 0 || listed < low)) {
            double floor =
                lk_greater(pool->best - depths[step++] * wanted.temperature, pool->floor);
            list_from(pool, floor);
            listed = weigh_list(pool, wanted.temperature).total;
            more = floor > pool->floor && step < sizeof depths / sizeof *depths;
        }
        lk_crossing crossing = cross(pool, low);
        if (whole.error == 0 || listed < low ||
            crossing.through >= share_of(wanted, whole.mass.total + whole.error))
            return crossing.token;
        whole = lk_row_mass(pool->row, wanted.temperature, 0);
    }
}

void lk_pool_list(lk_pool *pool) {
    if (pool->listed) return;
    if (pool->top_p < 1)
        keep_through(pool, cross_row(pool, (share){pool->top_p, pool->top_p_temperature, false}));
    else
        list_from(pool, pool->floor);
    pool->top_p = 1;
}

void lk_pool_floor(lk_pool *pool, double floor) {
    if (!pool->listed) {
        pool->floor = lk_greater(floor, pool->floor);
        return;
    }
    double *y = pool->row->scratch.y;
    int32_t *ids = pool->row->scratch.ids;
    size_t count = 0;
    for (size_t i = 0; i < pool->count; i++) {
        y[count] = y[i];
        ids[count] = ids[i];
        count += y[i] >= floor;
    }
    pool->count = count;
}

void lk_pool_top_p(lk_pool *pool, double top_p) {
    if (top_p >= 1) return;
    if (top_p * pool->row->end < 1) { /* rank 1 alone weighs more than the share */
        lk_pool_top_k(pool, 1);
    } else if (lk_pool_is_whole(pool)) {
        pool->top_p = top_p;
        pool->top_p_temperature = pool->temperature;
    } else {
        lk_pool_list(pool);
        keep_through(pool, cross_list(pool, (share){top_p, pool->temperature, false}));
    }
}

lk_token lk_pool_quantile(lk_pool pool, double fraction) {
    share wanted = {fraction, pool.temperature, true};
    if (lk_pool_is_whole(&pool)) return cross_row(&pool, wanted);
    lk_pool_list(&pool);
    return cross_list(&pool, wanted);
}

void lk_pool_find_best(lk_pool *pool) {
    pool->best = pool->row->vector->range(pool->row->scratch.y, pool->count).high;
    if (!isfinite(pool->best)) pool->count = 0;
}

lk_mass lk_pool_mass(lk_pool *pool) {
    if (!pool->listed && pool->top_p == 1)
        return lk_exact_mass(pool->row, pool->temperature, pool->floor);
    lk_pool_list(pool);
    return weigh_list(pool, pool->temperature);
}

lk_moments lk_pool_moments(lk_pool *pool) {
    if (lk_pool_is_whole(pool)) return lk_row_moments(pool->row);
    lk_pool_list(pool);
    return pool->row->vector->moments(pool->row->scratch.y, pool->count, pool->best);
}

/* Collects at least the k best dense tokens from `least` up, and not many more. */
static size_t collect_best(const lk_row *row, size_t k, float least) {
    const lk_vector *vector = row->vector;
    float *keys = row->scratch.keys;
    size_t ties = row->exact_keys ? k : SIZE_MAX, blocks = (size_t)row->blocks;
    if (2 * k <= blocks) {
        /* k groups hold a key from their k-th greatest maximum up. */
        size_t groups = ((4 * k < blocks ? 4 * k : blocks) + 15) & ~(size_t)15;
        vector->group_maxima(row, groups, keys);
        return vector->collect(row, vector->floor_of_best(keys, groups, k, k / 8, least), ties);
    }
    /* Too few blocks for that: guess from one token a block, and check the count. */
    float *samples = row->scratch.bounds;
    for (int32_t block = 0; block < row->blocks; block++) {
        int32_t id = block * LK_BLOCK + (block * 37 & 63);
        samples[block] = lk_row_is_dense(row, id) ? lk_narrow(lk_row_x(row, id)) : -INFINITY;
    }
    for (size_t rank = k / LK_BLOCK + 3 * (size_t)sqrt((double)k / LK_BLOCK) + 3;; rank *= 3) {
        float floor = vector->floor_of_best(samples, blocks, rank, rank / 16, least);
        size_t count = vector->collect(row, floor, ties);
        if (count >= k || floor == least) return count;
    }
}

static void list_best(lk_pool *pool, size_t k) {
    const lk_row *row = pool->row;
    float *keys = row->scratch.keys, least = lk_row_key_floor(row, pool->floor);
    size_t count = collect_best(row, k, least);
    double floor = pool->floor;
    if (count > k) {
        least = row->vector->floor_of_best(keys, count, k, 0, least);
        count = row->vector->keep_keys(keys, row->scratch.ids, count, least);
        /* k dense tokens beat any sparse one under this. */
        if (row->sparse_count && least > -FLT_MAX)
            floor = lk_greater(lk_capped(-lk_next_key(-least), row->cap), floor);
    }
    list_collected(pool, count, floor);
}

void lk_pool_top_k(lk_pool *pool, size_t k) {
    const lk_row *row = pool->row;
    if (k >= (size_t)(row->end - row->begin)) return;
    if (k == 1 && !pool->listed) { /* no cut removes rank 1 from a dense pool */
        lk_token best = lk_row_best(row);
        row->scratch.y[0] = best.y;
        row->scratch.ids[0] = best.id;
        pool->count = best.id >= 0;
        pool->listed = true;
        pool->top_p = 1;
    } else if (!pool->listed && pool->top_p == 1) {
        list_best(pool, k);
    }
    lk_pool_list(pool);
    if (pool->count > k)
        keep_through(pool, lk_find_crossing(row, pool->count, NULL, (double)k).token);
}

size_t lk_pool_peek(lk_pool *pool, size_t k) {
    if (pool->top_p < 1) lk_pool_list(pool);
    lk_pool best = *pool;
    if (!best.listed) lk_pool_top_k(&best, k);
    lk_pool_list(&best);
    if (best.count > k) {
        lk_token last = lk_find_crossing(pool->row, best.count, NULL, (double)k).token;
        best.count = lk_rank_through(pool->row, best.count, last);
    } else {
        lk_rank_list(pool->row, best.count);
    }
    return best.count < k ? best.count : k;
}
