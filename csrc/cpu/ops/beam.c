/* One step of beam search. */
#include <stdlib.h>

#include "cpu/cuts.h"
#include "cpu/mass.h"
#include "ops.h"

void lk_pad_extensions(const lk_row *row, const lk_request *request, int64_t from) {
    for (int64_t i = from, k = request->results.k; i < k; i++)
        request->extensions[row->index * k + i] = (lk_extension){-INFINITY, -INFINITY, -1, -1};
}

lk_status lk_beam_row(lk_row *row, const lk_request *request) {
    const int64_t k = request->results.k;
    lk_row_open_unadjusted(row);
    const lk_settings *settings = row->settings;
    const bool cuts = settings->top_k > 0 || settings->top_p < 1 || settings->min_p > 0;
    lk_status status = lk_row_scan_for_mass(row, cuts ? 0 : settings->temperature, true);
    if (status != LK_OK) return status;
    lk_candidates candidates = lk_candidates_of(row);
    lk_apply_settings(&candidates);
    bool uncut = lk_candidates_is_whole(&candidates);
    if (!uncut) lk_candidates_list(&candidates);
    double temperature = candidates.temperature;
    double log_total =
        log(uncut ? lk_reported_total(row, temperature) : lk_candidates_mass(&candidates).total);
    if (lk_candidates_is_empty(&candidates)) return LK_ROW_CHANGED;

    /* Log-probabilities are y on another scale, so adjusting them needs no row written. */
    double best = candidates.best;
    row->zero = best + temperature * log_total;
    row->unit = temperature;
    if (!uncut) lk_row_keep_only(row, row->scratch.ids, candidates.count);
    lk_row_apply_adjustments(row);
    if (row->live) status = lk_row_scan(row);
    if (status != LK_OK && status != LK_ROW_EMPTY) return status;

    candidates = lk_candidates_of(row);
    size_t count = status == LK_OK ? lk_candidates_peek(&candidates, (size_t)k) : 0;
    for (size_t i = 0; i < count; i++) {
        lk_token token = row->scratch.ranked[i];
        double logprob = lk_log_weight(token.y, best, temperature) - log_total;
        request->extensions[row->index * k + (int64_t)i] =
            (lk_extension){request->scores[row->index] + logprob, logprob, row->index, token.id};
    }
    lk_pad_extensions(row, request, (int64_t)count);
    return LK_OK;
}

static int best_first(const void *left, const void *right) {
    const lk_extension *a = left, *b = right;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    /* As unsigned, the padding's -1 comes last. */
    if (a->beam != b->beam) return (uint64_t)a->beam < (uint64_t)b->beam ? -1 : 1;
    return (a->token > b->token) - (a->token < b->token);
}

void lk_sort_extensions(lk_extension *extensions, size_t count) {
    qsort(extensions, count, sizeof *extensions, best_first);
}
