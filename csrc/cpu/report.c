#include "report.h"

#include "mass.h"

lk_top_list lk_top_list_of(const lk_results *results, int64_t row) {
    if (!results->k) return (lk_top_list){0};
    int64_t start = row * results->k, size = lk_item_size(results->top_dtype);
    char *values = results->top_values;
    return (lk_top_list){results->k, results->top_ids + start,
                         values ? values + start * size : NULL, results->top_dtype};
}

static lk_top_list list_in(const lk_report *report) {
    return (lk_top_list){report->k, report->ids, report->values, LK_FLOAT64};
}

static void put(lk_top_list out, int64_t i, int64_t id, double value) {
    out.ids[i] = id;
    if (out.values) lk_put(out.dtype, out.values, (int32_t)i, value);
}

static void pad(lk_top_list out, int64_t from, double value) {
    for (int64_t i = from; i < out.k; i++) put(out, i, -1, value);
}

void lk_mark_results(const lk_request *request, int64_t row) {
    const lk_results *results = &request->results;
    lk_report *report = lk_wanted_report(request, row);
    if (results->tokens) results->tokens[row] = -1;
    lk_fill_numbers(results, row, NAN);
    if (results->ranks) results->ranks[row] = -1;
    pad(report ? list_in(report) : lk_top_list_of(results, row), 0, NAN);
    if (!report) return;
    report->logprob = NAN;
    report->rank = -1;
}

bool lk_write_top(lk_candidates *candidates, const double *log_total, lk_top_list out) {
    if (!out.k) return true;
    size_t count = lk_candidates_peek(candidates, (size_t)out.k);
    for (size_t i = 0; i < count; i++) {
        lk_token token = candidates->row->scratch.ranked[i];
        if (log_total)
            token.y =
                lk_log_weight(token.y, candidates->best, candidates->temperature) - *log_total;
        put(out, (int64_t)i, token.id, token.y);
    }
    pad(out, (int64_t)count, -INFINITY);
    return count > 0;
}

static int64_t rank_of(lk_candidates candidates, lk_token token) {
    const lk_scratch *scratch = &candidates.row->scratch;
    if (!(token.y > -INFINITY)) return -1;
    if (!candidates.listed) lk_candidates_floor(&candidates, token.y);
    lk_candidates_list(&candidates);
    int64_t rank = 1;
    for (size_t i = 0; i < candidates.count; i++)
        rank +=
            lk_ranks_before(candidates.row, (lk_token){scratch->y[i], scratch->ids[i], 0}, token);
    return rank;
}

bool lk_write_report(lk_candidates *candidates, lk_token token, lk_report *out) {
    double log_total = log(lk_candidates_is_whole(candidates)
                               ? lk_reported_total(candidates->row, candidates->temperature)
                               : lk_candidates_mass(candidates).total);
    out->logprob = lk_log_weight(token.y, candidates->best, candidates->temperature) - log_total;
    out->rank = rank_of(*candidates, token);
    return lk_write_top(candidates, &log_total, list_in(out));
}
