/* The survivors, and the cuts that keep a start of the ranking, which one bound describes. */
#pragma once

#include "select.cuh"

struct Candidates {
    Token last;         /* its id is -1 if the row is refused, or has changed since the scan */
    int listed;         /* the survivors are the first this many of the list, in order; or 0 */
    double temperature; /* so far */
    double top_p;       /* under 1 if this cut of the whole row is left for the draw to test */
    Token spared;       /* that cut keeps all up to this one, for min_keep; or NO_BOUND */
};

#define NO_BOUND (Token{INFINITY, -1, 0})

DEVICE Candidates whole_row(double temperature) { return {WHOLE_ROW, 0, temperature, 1, NO_BOUND}; }

DEVICE bool is_whole(const Candidates &candidates) {
    return candidates.last.y == -INFINITY && candidates.last.id >= 0 && candidates.top_p == 1;
}

DEVICE Token later_of(Token token, Token bound) {
    return bound.id < 0 || is_within(token, bound) || token.id < 0 ? bound : token;
}

DEVICE void keep_listed(Candidates &candidates, int count) {
    candidates.listed = count;
    candidates.last = count ? list[count - 1] : NO_TOKEN;
}

NOINLINE void keep_within(Candidates &candidates, Token bound) {
    const Token last = candidates.last;
    if (candidates.listed) {
        int count = 0;
        for (int start = 0; start < candidates.listed; start += LK_THREADS) {
            int i = start + thread();
            count += __syncthreads_count(i < candidates.listed && is_within(list[i], bound));
        }
        keep_listed(candidates, count);
    } else if (bound.id < 0 || (bound.y == last.y && bound.id == last.id) ||
               ranks_before(bound, last)) {
        candidates.last = bound;
    }
}

NOINLINE Mass candidates_mass(const Candidates &candidates) {
    if (!candidates.listed) return exact_mass(candidates.last, candidates.temperature);
    Mass own = {0, 0};
    for (int i = thread(); i < candidates.listed; i += LK_THREADS)
        own.add(lk_log_weight(list[i].y, row.best, candidates.temperature));
    return {block_sum(own.total), block_sum(own.moment)};
}

DEVICE double candidates_count(const Candidates &candidates) {
    if (has_sums(candidates.last, candidates.temperature)) return row.sums.count;
    return candidates.listed ? candidates.listed : count_tokens(-INFINITY, candidates.last);
}

/* Tokens that are lighter than this together weigh less than what follows the target. */
DEVICE double negligible_weight(double total, double target) {
    return fmax((total - target) / 2 / (row.end - row.begin), exp(-LK_NOISE_REACH));
}

/* The first token up to `last` whose running weight reaches a share of theirs. */
NOINLINE Token token_at_share(Token last, double temperature, double share, bool strictly) {
    const double total = exact_mass(last, temperature).total, target = share * total;
    return first_reaching(
        lk_least_with_weight(negligible_weight(total, target), row.best, temperature), last,
        BY_WEIGHT(temperature, total), target, strictly);
}

/* Makes the top-p cut that was left for the draw. */
NOINLINE void settle(Candidates &candidates) {
    if (candidates.top_p == 1) return;
    const Token edge = token_at_share(WHOLE_ROW, row.mass_temperature, candidates.top_p, false);
    candidates.top_p = 1;
    candidates.listed = 0;
    keep_within(candidates, later_of(candidates.spared, edge));
}

/* It lists them, unless they are too many. */
NOINLINE void keep_best(Candidates &candidates, int64_t k) {
    k = k < LK_MAX_VOCABULARY ? k : LK_MAX_VOCABULARY;
    if (candidates.listed) {
        keep_listed(candidates, min(candidates.listed, (int)k));
    } else if (k > 1) {
        candidates.listed = list_first((int)k, candidates.last, list, LK_LIST);
    } else { /* Every cut keeps rank 1. */
        const Token first = first_token();
        __syncthreads();
        if (!thread()) list[0] = first;
        __syncthreads();
        candidates.top_p = 1;
        keep_listed(candidates, first.id >= 0);
    }
}

DEVICE void cut_top_k(Candidates &candidates, int64_t k) {
    if (k < row.end - row.begin) keep_best(candidates, k);
}

/* The k-th of the candidates, or their last. */
DEVICE Token token_at_rank(Candidates candidates, int64_t k) {
    keep_best(candidates, k);
    return candidates.last;
}

NOINLINE void cut_top_p(Candidates &candidates, double share, int64_t min_keep) {
    const Token spared = min_keep > 1 ? token_at_rank(candidates, min_keep) : NO_BOUND;
    if (candidates.listed) {
        int index =
            cross_list(candidates.listed, BY_WEIGHT(candidates.temperature, 1), share, 0, false);
        keep_listed(candidates, max(index + 1, min(candidates.listed, (int)min_keep)));
    } else if (is_whole(candidates) && table_has_mass(candidates.temperature)) {
        candidates.top_p = share;
        candidates.spared = spared;
    } else {
        candidates.last =
            later_of(spared, token_at_share(candidates.last, candidates.temperature, share, false));
    }
}

NOINLINE void keep_from(Candidates &candidates, double floor, int64_t min_keep) {
    Token bound = {floor, ANY_ID, 0};
    if (min_keep > 1 || floor > row.best)
        bound = later_of(token_at_rank(candidates, min_keep), bound);
    keep_within(candidates, bound);
}

DEVICE double least_with_weight(const Candidates &candidates, double weight) {
    return lk_least_with_weight(weight, row.best, candidates.temperature);
}
