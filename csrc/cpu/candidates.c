#include "candidates.h"

#include "mass.h"

/* Lists the `collected` dense tokens and the sparse ones, from `floor` up. */
static void list_collected(lk_candidates *candidates, size_t collected, double floor) {
    const lk_row *row = candidates->row;
    const lk_scratch *scratch = &row->scratch;
    double *y = scratch->y;
    int32_t *ids = scratch->ids;
    lk_row_values(row, scratch->keys, ids, collected, y);
    floor = lk_greater(floor, -DBL_MAX);
    /* Rounded keys and floors let a few extra tokens in, and so does a row that has changed. */
    size_t count = collected;
    lk_interval range = row->vector->range(y, collected);
    if (!row->exact_keys || range.low < floor || range.high > candidates->best) {
        count = 0;
        for (size_t i = 0; i < collected; i++) {
            double value = y[i];
            y[count] = value;
            ids[count] = ids[i];
            count += (value >= floor) & (value <= candidates->best);
        }
    }
    for (size_t i = 0; i < row->sparse_count; i++) {
        y[count] = scratch->sparse_y[i];
        ids[count] = scratch->sparse_ids[i];
        count += y[count] >= floor;
    }
    candidates->count = count;
    candidates->listed = true;
}

static void list_from(lk_candidates *candidates, double floor) {
    const lk_row *row = candidates->row;
    list_collected(candidates, row->vector->collect(row, lk_row_key_floor(row, floor), SIZE_MAX),
                   floor);
}

/* Keeps the listed tokens that do not rank after `last`. */
static void keep_through(lk_candidates *candidates, lk_token last) {
    double *y = candidates->row->scratch.y;
    int32_t *ids = candidates->row->scratch.ids;
    size_t count = 0;
    for (size_t i = 0; i < candidates->count; i++) {
        lk_token token = {y[i], ids[i], 0};
        y[count] = token.y;
        ids[count] = token.id;
        count += !lk_ranks_before(candidates->row, last, token);
    }
    candidates->count = count;
}

static lk_mass weigh_list(const lk_candidates *candidates, double temperature) {
    const lk_scratch *scratch = &candidates->row->scratch;
    return candidates->row->vector->weigh(scratch->y, candidates->count,
                                          (lk_weighing){candidates->best, temperature, -INFINITY},
                                          scratch->weights);
}

static lk_crossing cross(const lk_candidates *candidates, double target) {
    if (!candidates->count) return (lk_crossing){{-INFINITY, -1, 0}, 0, 0};
    return lk_find_crossing(candidates->row, candidates->count, candidates->row->scratch.weights,
                            target);
}

typedef struct share {
    double fraction, temperature;
    bool exceed; /* the cumulative weight must exceed the share, not just reach it */
} share;

static double share_of(share wanted, double total) {
    return wanted.exceed ? nextafter(wanted.fraction * total, INFINITY) : wanted.fraction * total;
}

static lk_token cross_list(const lk_candidates *candidates, share wanted) {
    return cross(candidates, share_of(wanted, weigh_list(candidates, wanted.temperature).total))
        .token;
}

/* The token at which a share of the whole row's weight is crossed, or the last from the candidates'
 * floor up. Lists a little more than the tokens up to it. */
static lk_token cross_row(lk_candidates *candidates, share wanted) {
    static const double depths[] = {3, 6, 8, 10, 12, 14, 17, 22, LK_WEIGHT_REACH};
    lk_estimate whole = lk_row_mass(candidates->row, wanted.temperature, 1e-3);
    double listed = 0;
    bool more = true;
    for (size_t step = 0;;) {
        double low = share_of(wanted, whole.mass.total - whole.error);
        while (more && (step == 0 || listed < low)) {
            double floor = lk_greater(candidates->best - depths[step++] * wanted.temperature,
                                      candidates->floor);
            list_from(candidates, floor);
            listed = weigh_list(candidates, wanted.temperature).total;
            more = floor > candidates->floor && step < sizeof depths / sizeof *depths;
        }
        lk_crossing crossing = cross(candidates, low);
        if (whole.error == 0 || listed < low ||
            crossing.through >= share_of(wanted, whole.mass.total + whole.error))
            return crossing.token;
        whole = lk_row_mass(candidates->row, wanted.temperature, 0);
    }
}

void lk_candidates_list(lk_candidates *candidates) {
    if (candidates->listed) return;
    if (candidates->top_p < 1)
        keep_through(candidates,
                     cross_row(candidates,
                               (share){candidates->top_p, candidates->top_p_temperature, false}));
    else
        list_from(candidates, candidates->floor);
    candidates->top_p = 1;
}

void lk_candidates_floor(lk_candidates *candidates, double floor) {
    if (!candidates->listed) {
        candidates->floor = lk_greater(floor, candidates->floor);
        return;
    }
    double *y = candidates->row->scratch.y;
    int32_t *ids = candidates->row->scratch.ids;
    size_t count = 0;
    for (size_t i = 0; i < candidates->count; i++) {
        y[count] = y[i];
        ids[count] = ids[i];
        count += y[i] >= floor;
    }
    candidates->count = count;
}

void lk_candidates_top_p(lk_candidates *candidates, double top_p) {
    if (top_p >= 1) return;
    if (top_p * candidates->row->end < 1) { /* rank 1 alone weighs more than the share */
        lk_candidates_top_k(candidates, 1);
    } else if (lk_candidates_is_whole(candidates)) {
        candidates->top_p = top_p;
        candidates->top_p_temperature = candidates->temperature;
    } else {
        lk_candidates_list(candidates);
        keep_through(candidates,
                     cross_list(candidates, (share){top_p, candidates->temperature, false}));
    }
}

lk_token lk_candidates_quantile(lk_candidates candidates, double fraction) {
    share wanted = {fraction, candidates.temperature, true};
    if (lk_candidates_is_whole(&candidates)) return cross_row(&candidates, wanted);
    lk_candidates_list(&candidates);
    return cross_list(&candidates, wanted);
}

void lk_candidates_find_best(lk_candidates *candidates) {
    candidates->best =
        candidates->row->vector->range(candidates->row->scratch.y, candidates->count).high;
    if (!isfinite(candidates->best)) candidates->count = 0;
}

lk_mass lk_candidates_mass(lk_candidates *candidates) {
    if (!candidates->listed && candidates->top_p == 1)
        return lk_exact_mass(candidates->row, candidates->temperature, candidates->floor);
    lk_candidates_list(candidates);
    return weigh_list(candidates, candidates->temperature);
}

double lk_candidates_total(lk_candidates *candidates) {
    return lk_candidates_is_whole(candidates)
               ? lk_exact_total(candidates->row, candidates->temperature)
               : lk_candidates_mass(candidates).total;
}

size_t lk_candidates_count(lk_candidates *candidates) {
    if (lk_candidates_is_whole(candidates)) return lk_row_count(candidates->row);
    lk_candidates_list(candidates);
    return candidates->count;
}

lk_moments lk_candidates_moments(lk_candidates *candidates) {
    if (lk_candidates_is_whole(candidates)) return lk_row_moments(candidates->row);
    lk_candidates_list(candidates);
    return candidates->row->vector->moments(candidates->row->scratch.y, candidates->count,
                                            candidates->best);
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

static void list_best(lk_candidates *candidates, size_t k) {
    const lk_row *row = candidates->row;
    float *keys = row->scratch.keys, least = lk_row_key_floor(row, candidates->floor);
    size_t count = collect_best(row, k, least);
    double floor = candidates->floor;
    if (count > k) {
        least = row->vector->floor_of_best(keys, count, k, 0, least);
        count = row->vector->keep_keys(keys, row->scratch.ids, count, least);
        /* k dense tokens beat any sparse one under this. */
        if (row->sparse_count && least > -FLT_MAX)
            floor = lk_greater(lk_capped(-lk_next_key(-least), row->cap), floor);
    }
    list_collected(candidates, count, floor);
}

void lk_candidates_top_k(lk_candidates *candidates, size_t k) {
    const lk_row *row = candidates->row;
    if (k >= (size_t)(row->end - row->begin)) return;
    if (k == 1 && !candidates->listed) { /* no cut removes rank 1 from dense candidates */
        lk_token best = lk_row_best(row);
        row->scratch.y[0] = best.y;
        row->scratch.ids[0] = best.id;
        candidates->count = best.id >= 0;
        candidates->listed = true;
        candidates->top_p = 1;
    } else if (!candidates->listed && candidates->top_p == 1) {
        list_best(candidates, k);
    }
    lk_candidates_list(candidates);
    if (candidates->count > k)
        keep_through(candidates, lk_find_crossing(row, candidates->count, NULL, (double)k).token);
}

size_t lk_candidates_peek(lk_candidates *candidates, size_t k) {
    if (candidates->top_p < 1) lk_candidates_list(candidates);
    lk_candidates best = *candidates;
    if (!best.listed) lk_candidates_top_k(&best, k);
    lk_candidates_list(&best);
    if (best.count > k) {
        lk_token last = lk_find_crossing(candidates->row, best.count, NULL, (double)k).token;
        best.count = lk_rank_through(candidates->row, best.count, last);
    } else {
        lk_rank_list(candidates->row, best.count);
    }
    return best.count < k ? best.count : k;
}
