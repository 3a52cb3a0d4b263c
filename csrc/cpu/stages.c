#include "stages.h"

#include "mass.h"

/* Top-h and mirostat 1 look at this many of the best tokens. */
enum { HEAD = 100 };

void lk_set_temperature(lk_pool *pool, double temperature) {
    if (temperature > 0)
        pool->temperature = temperature;
    else
        lk_pool_top_k(pool, 1);
}

double lk_dynamic_temperature(lk_pool *pool, double middle, double range, double exponent) {
    double count = lk_pool_moments(pool).count, low = lk_greater(middle - range, 0);
    if (count < 2) return 1;
    double evenness = lk_lesser(lk_entropy_of(lk_pool_mass(pool)) / log(count), 1);
    return lk_lesser(low + (middle + range - low) * pow(evenness, exponent), DBL_MAX);
}

static void keep_from(lk_pool *pool, double floor, size_t min_keep) {
    if (min_keep > 1) {
        size_t count = lk_pool_peek(pool, min_keep);
        if (count < min_keep) return;
        if (pool->row->scratch.ranked[count - 1].y < floor) floor = INFINITY;
    }
    if (floor > pool->best)
        lk_pool_top_k(pool, min_keep);
    else
        lk_pool_floor(pool, floor);
}

void lk_cut_n_sigma(lk_pool *pool, double sigmas) {
    lk_moments moments = lk_pool_moments(pool);
    double mean = moments.sum / moments.count;
    double variance = moments.squares / moments.count - mean * mean;
    if (isfinite(variance))
        lk_pool_floor(pool, pool->best - sigmas * sqrt(lk_greater(variance, 0)));
}

LK_INLINE double log_weight_in(const lk_pool *pool, double y) {
    return lk_log_weight(y, pool->best, pool->temperature);
}

void lk_cut_top_h(lk_pool *pool, double share) {
    lk_pool_top_k(pool, HEAD);
    lk_pool_list(pool);
    lk_mass mass = lk_pool_mass(pool);
    const lk_scratch *scratch = &pool->row->scratch;
    lk_rank_list(pool->row, pool->count);
    double log_total = log(mass.total), through[HEAD + 1] = {0};
    size_t count = pool->count < HEAD ? pool->count : HEAD, kept = 1;
    for (size_t i = 0; i < count; i++) {
        double p = scratch->weights[scratch->ranked[i].index] / mass.total;
        double surprise = log_total - log_weight_in(pool, scratch->ranked[i].y);
        through[i + 1] = through[i] + (p > 0 ? p * surprise : 0);
    }
    while (kept < count && through[kept + 1] <= share * through[count]) kept++;
    lk_pool_top_k(pool, kept);
}

/* Whether this weight is at least a share of the pool's. */
static bool holds_share(lk_pool *pool, double weight, double share) {
    if (lk_pool_is_whole(pool)) {
        lk_estimate whole = lk_row_mass(pool->row, pool->temperature, 1e-3);
        if (fabs(weight - share * whole.mass.total) > whole.error)
            return weight > share * whole.mass.total;
    }
    return weight >= share * lk_pool_mass(pool).total;
}

void lk_cut_top_p(lk_pool *pool, double share, size_t min_keep) {
    if (min_keep > 1) {
        size_t count = lk_pool_peek(pool, min_keep - 1);
        double head = 0;
        for (size_t i = 0; i < count; i++)
            head += exp(log_weight_in(pool, pool->row->scratch.ranked[i].y));
        if (count < min_keep - 1 || holds_share(pool, head, share)) {
            lk_pool_top_k(pool, min_keep);
            return;
        }
    }
    lk_pool_top_p(pool, share);
}

static double least_with_weight(const lk_pool *pool, double weight) {
    return lk_least_with_weight(weight, pool->best, pool->temperature);
}

void lk_cut_min_p(lk_pool *pool, double share, size_t min_keep) {
    keep_from(pool, least_with_weight(pool, share), min_keep);
}

/* The least y with probability `cutoff`, or with eta's lower one. */
static double least_with_probability(lk_pool *pool, double cutoff, bool eta) {
    /* Covers the float32 total and entropy. */
    const double doubt = 3e-4;
    /* Under so low a cutoff, some token nearly always lies within the doubt. */
    for (bool exact = !lk_pool_is_whole(pool) || cutoff < 1e-6;; exact = true) {
        lk_mass mass = exact ? lk_pool_mass(pool) : lk_reported_mass(pool->row, pool->temperature);
        double weight =
            mass.total *
            (eta ? lk_lesser(cutoff, sqrt(cutoff) * exp(-lk_entropy_of(mass))) : cutoff);
        if (exact) return least_with_weight(pool, weight);
        /* If no token lies where the floor may be, any floor there will do. */
        lk_pool trial = *pool;
        double high = least_with_weight(pool, weight * (1 + doubt));
        lk_pool_floor(&trial, least_with_weight(pool, weight * (1 - doubt)));
        lk_pool_list(&trial);
        if (pool->row->vector->range(pool->row->scratch.y, trial.count).low >= high) return high;
    }
}

void lk_cut_epsilon(lk_pool *pool, double epsilon, size_t min_keep) {
    keep_from(pool, least_with_probability(pool, epsilon, false), min_keep);
}

void lk_cut_eta(lk_pool *pool, double eta, size_t min_keep) {
    keep_from(pool, least_with_probability(pool, eta, true), min_keep);
}

void lk_cut_xtc(lk_pool *pool, double threshold, const lk_id_set *exempt, size_t min_keep) {
    lk_row *row = pool->row;
    if (!lk_pool_is_whole(pool)) lk_pool_list(pool);
    double floor = least_with_probability(pool, threshold, false), *y = row->scratch.y;
    const int32_t *ids = row->scratch.ids;
    double survivors = min_keep > 1 ? lk_pool_moments(pool).count : INFINITY;
    lk_pool likely = *pool;
    if (!likely.listed) lk_pool_floor(&likely, floor);
    lk_pool_list(&likely);

    lk_token last = {INFINITY, -1, -1};
    size_t over = 0;
    for (size_t i = 0; i < likely.count; i++) {
        lk_token token = {y[i], ids[i], (int32_t)i};
        if (token.y >= floor && (!over++ || lk_ranks_before(row, last, token))) last = token;
    }
    if (over < 2 || survivors - (double)(over - 1) < (double)min_keep) return;
    for (size_t i = 0; i < likely.count; i++) {
        if (y[i] < floor || ids[i] == last.id || lk_set_has(exempt, (uint32_t)ids[i])) continue;
        y[i] = -INFINITY;
        if (!pool->listed) lk_row_ban(row, ids[i]);
    }
    if (pool->listed) {
        lk_pool_floor(pool, -DBL_MAX);
        lk_pool_find_best(pool);
    } else { /* one more scan costs far less than listing the row */
        pool->listed = lk_row_scan(row) != LK_OK;
        pool->best = row->best;
    }
}

/* Lists the tokens whose log weight is near enough to `centre` to hold `wanted`, and all above. */
static void list_typical(lk_pool *pool, double centre, double wanted, size_t min_keep) {
    static const double reaches[] = {2, 4, 6, 9, 13};
    const lk_scratch *scratch = &pool->row->scratch;
    for (size_t step = 0; step < sizeof reaches / sizeof *reaches; step++) {
        lk_pool trial = *pool;
        lk_pool_floor(&trial, pool->best + (centre - reaches[step] - 0.1) * pool->temperature);
        lk_pool_list(&trial);
        lk_pool_mass(&trial);
        double held = 0;
        size_t count = 0;
        for (size_t i = 0; i < trial.count; i++) {
            bool near = fabs(log_weight_in(pool, scratch->y[i]) - centre) <= reaches[step];
            held += near ? scratch->weights[i] : 0;
            count += near;
        }
        if (held > wanted * (1 + 1e-9) && count >= min_keep) {
            *pool = trial;
            return;
        }
    }
    lk_pool_list(pool);
    lk_pool_mass(pool);
}

void lk_cut_typical(lk_pool *pool, double share, size_t min_keep) {
    lk_mass mass = lk_pool_mass(pool);
    double centre = -mass.moment / mass.total, wanted = share * mass.total;
    if (!pool->listed) list_typical(pool, centre, wanted, min_keep);
    if (pool->count <= min_keep) return;

    /* For a while the list is ranked by nearness to the centre. */
    const lk_row *row = pool->row;
    double *y = row->scratch.y, *saved = row->scratch.saved_y;
    int32_t *ids = row->scratch.ids;
    for (size_t i = 0; i < pool->count; i++) {
        saved[i] = y[i];
        y[i] = lk_greater(-fabs(log_weight_in(pool, y[i]) - centre), -DBL_MAX);
    }
    lk_token last = lk_find_crossing(row, pool->count, row->scratch.weights, wanted).token;
    if (min_keep > 1) {
        lk_token least = lk_find_crossing(row, pool->count, NULL, (double)min_keep).token;
        if (lk_ranks_before(row, last, least)) last = least;
    }
    size_t count = 0;
    for (size_t i = 0; i < pool->count; i++) {
        lk_token token = {y[i], ids[i], 0};
        y[count] = saved[i];
        ids[count] = token.id;
        count += !lk_ranks_before(row, last, token);
    }
    pool->count = count;
    lk_pool_find_best(pool);
}

void lk_cut_mirostat_1(lk_pool *pool, double mu) {
    size_t count = lk_pool_peek(pool, HEAD);
    const lk_token *ranked = pool->row->scratch.ranked;
    double products = 0, squares = 0;
    for (size_t i = 0; i + 1 < count; i++) {
        double step = log((double)(i + 2) / (double)(i + 1));
        products += step * ((ranked[i].y - ranked[i + 1].y) / pool->temperature);
        squares += step * step;
    }
    /* The exponent of a Zipf law through the head, and the k that gives it the surprise mu. */
    double zipf = products / squares, excess = zipf - 1;
    double k = pow(excess * exp2(mu) / (1 - pow(pool->row->end, -excess)), 1 / zipf);
    if (k < LK_MAX_VOCABULARY) lk_pool_top_k(pool, k > 1 ? (size_t)k : 1);
}

void lk_favour_probability(lk_pool *pool, double total, double target) {
    lk_scratch *scratch = &pool->row->scratch;
    double *restrict y = scratch->saved_y;
    const double *restrict weights = scratch->weights;
    scratch->saved_y = scratch->y;
    scratch->y = y;
    for (size_t i = 0, count = pool->count; i < count; i++) {
        double distance = (weights[i] * (1 / total) - target) * (1 / 0.3);
        y[i] = 5 - 10 * distance * distance / (1 + fabs(distance));
    }
    pool->temperature = 1;
    lk_pool_find_best(pool);
}
