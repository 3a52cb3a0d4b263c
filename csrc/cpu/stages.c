#include "stages.h"

#include "mass.h"

void lk_set_temperature(lk_candidates *candidates, double temperature) {
    if (temperature > 0)
        candidates->temperature = temperature;
    else
        lk_candidates_top_k(candidates, 1);
}

void lk_set_dynamic_temperature(lk_candidates *candidates, const lk_sampler_config *config) {
    double count = (double)lk_candidates_count(candidates);
    double entropy = lk_entropy_of(lk_candidates_mass(candidates));
    if (lk_needs_every_weight(config, entropy)) {
        lk_candidates_list(candidates);
        entropy = lk_entropy_of(lk_candidates_mass(candidates));
    }
    lk_set_temperature(candidates, lk_dynamic_temperature(config, entropy, count));
}

static void keep_from(lk_candidates *candidates, double floor, size_t min_keep) {
    if (min_keep > 1) {
        size_t count = lk_candidates_peek(candidates, min_keep);
        if (count < min_keep) return;
        if (candidates->row->scratch.ranked[count - 1].y < floor) floor = INFINITY;
    }
    if (floor > candidates->best)
        lk_candidates_top_k(candidates, min_keep);
    else
        lk_candidates_floor(candidates, floor);
}

void lk_cut_n_sigma(lk_candidates *candidates, double sigmas) {
    lk_moments moments = lk_candidates_moments(candidates);
    double floor =
        lk_n_sigma_floor(candidates->best, sigmas, moments.count, moments.sum, moments.squares);
    if (floor > -INFINITY) lk_candidates_floor(candidates, floor);
}

LK_INLINE double log_weight_in(const lk_candidates *candidates, double y) {
    return lk_log_weight(y, candidates->best, candidates->temperature);
}

void lk_cut_top_h(lk_candidates *candidates, double share) {
    lk_candidates_top_k(candidates, LK_HEAD);
    lk_candidates_list(candidates);
    lk_mass mass = lk_candidates_mass(candidates);
    const lk_scratch *scratch = &candidates->row->scratch;
    lk_rank_list(candidates->row, candidates->count);
    double log_total = log(mass.total), through[LK_HEAD + 1] = {0};
    size_t count = candidates->count < LK_HEAD ? candidates->count : LK_HEAD, kept = 1;
    for (size_t i = 0; i < count; i++) {
        double p = scratch->weights[scratch->ranked[i].index] / mass.total;
        double surprise = log_total - log_weight_in(candidates, scratch->ranked[i].y);
        through[i + 1] = through[i] + (p > 0 ? p * surprise : 0);
    }
    while (kept < count && through[kept + 1] <= share * through[count]) kept++;
    lk_candidates_top_k(candidates, kept);
}

/* Whether this weight is at least a share of the candidates'. */
static bool holds_share(lk_candidates *candidates, double weight, double share) {
    if (lk_candidates_is_whole(candidates)) {
        lk_estimate whole = lk_row_mass(candidates->row, candidates->temperature, 1e-3);
        if (fabs(weight - share * whole.mass.total) > whole.error)
            return weight > share * whole.mass.total;
    }
    return weight >= share * lk_candidates_total(candidates);
}

void lk_cut_top_p(lk_candidates *candidates, double share, size_t min_keep) {
    if (min_keep > 1) {
        size_t count = lk_candidates_peek(candidates, min_keep - 1);
        double head = 0;
        for (size_t i = 0; i < count; i++)
            head += exp(log_weight_in(candidates, candidates->row->scratch.ranked[i].y));
        if (count < min_keep - 1 || holds_share(candidates, head, share)) {
            lk_candidates_top_k(candidates, min_keep);
            return;
        }
    }
    lk_candidates_top_p(candidates, share);
}

static double least_with_weight(const lk_candidates *candidates, double weight) {
    return lk_least_with_weight(weight, candidates->best, candidates->temperature);
}

void lk_cut_min_p(lk_candidates *candidates, double share, size_t min_keep) {
    keep_from(candidates, least_with_weight(candidates, share), min_keep);
}

/* The least y with probability `cutoff`, or with eta's lower one. */
static double least_with_probability(lk_candidates *candidates, double cutoff, bool eta) {
    const double margin = eta ? LK_ENTROPY_MARGIN : LK_TOTAL_MARGIN;
    for (bool exact = !lk_candidates_is_whole(candidates) || lk_is_low_cutoff(cutoff);;
         exact = true) {
        const lk_row *row = candidates->row;
        const lk_mass mass =
            exact ? lk_candidates_mass(candidates)
            : eta ? lk_reported_mass(row, candidates->temperature)
                  : (lk_mass){.total = lk_reported_total(row, candidates->temperature)};
        double weight =
            mass.total * (eta ? lk_eta_probability(cutoff, lk_entropy_of(mass)) : cutoff);
        if (exact) return least_with_weight(candidates, weight);
        /* If no token lies where the floor may be, any floor there will do. */
        lk_candidates trial = *candidates;
        double high = least_with_weight(candidates, weight * (1 + margin));
        lk_candidates_floor(&trial, least_with_weight(candidates, weight * (1 - margin)));
        lk_candidates_list(&trial);
        if (row->vector->range(row->scratch.y, trial.count).low >= high) return high;
    }
}

void lk_cut_epsilon(lk_candidates *candidates, double epsilon, size_t min_keep) {
    keep_from(candidates, least_with_probability(candidates, epsilon, false), min_keep);
}

void lk_cut_eta(lk_candidates *candidates, double eta, size_t min_keep) {
    keep_from(candidates, least_with_probability(candidates, eta, true), min_keep);
}

void lk_cut_xtc(lk_candidates *candidates, double threshold, const lk_id_set *exempt,
                size_t min_keep) {
    lk_row *row = candidates->row;
    if (!lk_candidates_is_whole(candidates)) lk_candidates_list(candidates);
    double floor = least_with_probability(candidates, threshold, false), *y = row->scratch.y;
    const int32_t *ids = row->scratch.ids;
    double survivors = min_keep > 1 ? (double)lk_candidates_count(candidates) : INFINITY;
    lk_candidates likely = *candidates;
    if (!likely.listed) lk_candidates_floor(&likely, floor);
    lk_candidates_list(&likely);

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
        if (!candidates->listed) lk_row_ban(row, ids[i]);
    }
    if (candidates->listed) {
        lk_candidates_floor(candidates, -DBL_MAX);
        lk_candidates_find_best(candidates);
    } else { /* one more scan costs far less than listing the row */
        candidates->listed = lk_row_scan(row) != LK_OK;
        candidates->best = row->best;
    }
}

/* Lists the tokens whose log weight is near enough to `centre` to hold `wanted`, and all above. */
static void list_typical(lk_candidates *candidates, double centre, double wanted, size_t min_keep) {
    static const double reaches[] = {2, 4, 6, 9, 13};
    const lk_scratch *scratch = &candidates->row->scratch;
    for (size_t step = 0; step < sizeof reaches / sizeof *reaches; step++) {
        lk_candidates trial = *candidates;
        lk_candidates_floor(&trial, candidates->best +
                                        (centre - reaches[step] - 0.1) * candidates->temperature);
        lk_candidates_list(&trial);
        lk_candidates_mass(&trial);
        double held = 0;
        size_t count = 0;
        for (size_t i = 0; i < trial.count; i++) {
            bool near = fabs(log_weight_in(candidates, scratch->y[i]) - centre) <= reaches[step];
            held += near ? scratch->weights[i] : 0;
            count += near;
        }
        if (held > wanted * (1 + 1e-9) && count >= min_keep) {
            *candidates = trial;
            return;
        }
    }
    lk_candidates_list(candidates);
    lk_candidates_mass(candidates);
}

void lk_cut_typical(lk_candidates *candidates, double share, size_t min_keep) {
    lk_mass mass = lk_candidates_mass(candidates);
    double centre = -mass.moment / mass.total, wanted = share * mass.total;
    if (!candidates->listed) list_typical(candidates, centre, wanted, min_keep);
    if (candidates->count <= min_keep) return;

    /* For a while the list is ranked by nearness to the centre. */
    const lk_row *row = candidates->row;
    double *y = row->scratch.y, *saved = row->scratch.saved_y;
    int32_t *ids = row->scratch.ids;
    for (size_t i = 0; i < candidates->count; i++) {
        saved[i] = y[i];
        y[i] = lk_greater(-fabs(log_weight_in(candidates, y[i]) - centre), -DBL_MAX);
    }
    lk_token last = lk_find_crossing(row, candidates->count, row->scratch.weights, wanted).token;
    if (min_keep > 1) {
        lk_token least = lk_find_crossing(row, candidates->count, NULL, (double)min_keep).token;
        if (lk_ranks_before(row, last, least)) last = least;
    }
    size_t count = 0;
    for (size_t i = 0; i < candidates->count; i++) {
        lk_token token = {y[i], ids[i], 0};
        y[count] = saved[i];
        ids[count] = token.id;
        count += !lk_ranks_before(row, last, token);
    }
    candidates->count = count;
    lk_candidates_find_best(candidates);
}

double lk_cut_mirostat_1(lk_candidates *candidates, double mu) {
    size_t count = lk_candidates_peek(candidates, LK_HEAD);
    const lk_token *ranked = candidates->row->scratch.ranked;
    double products = 0, squares = 0;
    for (size_t i = 0; i + 1 < count; i++) {
        double step = lk_zipf_step(i);
        products += step * ((ranked[i].y - ranked[i + 1].y) / candidates->temperature);
        squares += step * step;
    }
    int32_t k = lk_mirostat_k(products / squares, mu, candidates->row->end);
    lk_candidates_top_k(candidates, (size_t)k);
    return lk_candidates_total(candidates);
}

double lk_cut_mirostat_2(lk_candidates *candidates, double mu) {
    const double cutoff = exp2(-mu);
    if (!lk_is_low_cutoff(cutoff) || !lk_candidates_is_whole(candidates)) {
        lk_cut_epsilon(candidates, cutoff, 1);
        lk_candidates_list(candidates);
        return lk_candidates_total(candidates);
    }
    const double whole = lk_candidates_total(candidates);
    keep_from(candidates, least_with_weight(candidates, whole * cutoff), 1);
    return candidates->listed ? lk_candidates_total(candidates)
                              : lk_exact_total_from(candidates->row, candidates->temperature,
                                                    candidates->floor, whole);
}

void lk_apply_adaptive_p(lk_candidates *candidates, double total, double aim) {
    lk_scratch *scratch = &candidates->row->scratch;
    double *restrict y = scratch->saved_y;
    const double *restrict weights = scratch->weights;
    scratch->saved_y = scratch->y;
    scratch->y = y;
    for (size_t i = 0, count = candidates->count; i < count; i++)
        y[i] = lk_adaptive_logit(weights[i] * (1 / total), aim);
    candidates->temperature = 1;
    lk_candidates_find_best(candidates);
}
