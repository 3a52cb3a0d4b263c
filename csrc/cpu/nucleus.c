#include "nucleus.h"

#include "mass.h"
#include "rank.h"

bool lk_nucleus_open(lk_nucleus *nucleus, const lk_row *row, double top_p, double temperature) {
    *nucleus = (lk_nucleus){
        .row = row, .top_p = top_p, .temperature = temperature, .total = {1, INFINITY}};
    return lk_fit_curve(row, temperature, &nucleus->curve);
}

static lk_verdict compare_with_share(lk_nucleus *nucleus, lk_interval before, double low,
                                     double high) {
    nucleus->total.low = lk_greater(low, nucleus->total.low);
    nucleus->total.high = lk_lesser(high, nucleus->total.high);
    if (before.high < nucleus->top_p * nucleus->total.low) return LK_INSIDE;
    return before.low > nucleus->top_p * nucleus->total.high ? LK_OUTSIDE : LK_TOO_CLOSE;
}

static lk_mass_query tokens_before(const lk_row *row, lk_token token) {
    if (!lk_row_is_dense(row, token.id)) {
        float floor = lk_row_key_floor(row, token.y);
        return (lk_mass_query){floor, INFINITY, lk_row_key_above(row, token.y), floor, -1, false};
    }
    float key = lk_narrow(lk_row_x(row, token.id));
    return (lk_mass_query){
        key, INFINITY, lk_next_key(key), key, row->exact_keys ? token.id >> 6 : -1, false};
}

lk_verdict lk_nucleus_test(lk_nucleus *nucleus, lk_token token) {
    const lk_row *row = nucleus->row;
    if (token.y == row->best && lk_row_best(row).id == token.id) return LK_INSIDE;

    double sparse = lk_weigh_sparse(row, nucleus->temperature).total, sparse_before = 0;
    for (size_t i = 0; i < row->sparse_count; i++) {
        lk_token other = {row->scratch.sparse_y[i], row->scratch.sparse_ids[i], 0};
        sparse_before += lk_ranks_before(row, other, token) ? row->scratch.sparse_weights[i] : 0;
    }

    /* First only the blocks that hold something ranked before the token. */
    lk_mass_query query = tokens_before(row, token);
    lk_estimate head = lk_estimate_dense(row, &nucleus->curve, &query);
    double own = lk_row_is_dense(row, token.id)
                     ? exp(lk_log_weight(token.y, row->best, nucleus->temperature))
                     : 0;
    lk_interval before = {sparse_before + head.mass.sure - head.error,
                          sparse_before + head.mass.maybe - own + head.error};
    double low = sparse + head.mass.total - head.error, high = low + 2 * head.error;
    lk_verdict verdict = compare_with_share(nucleus, before, low, INFINITY);
    if (verdict != LK_TOO_CLOSE || nucleus->total_summed) return verdict;

    /* Each other block weighs from 1 to 64 times its maximum. */
    lk_interval maxima = lk_estimate_maxima(row, &nucleus->curve, query.from);
    verdict = compare_with_share(nucleus, before, low + maxima.low, high + LK_BLOCK * maxima.high);
    if (verdict != LK_TOO_CLOSE) return verdict;

    query = (lk_mass_query){row->least_key, query.from, INFINITY, INFINITY, -1, false};
    lk_estimate tail = lk_estimate_dense(row, &nucleus->curve, &query);
    nucleus->total_summed = true;
    return compare_with_share(nucleus, before, low + tail.mass.total - tail.error,
                              high + tail.mass.total + tail.error);
}
