/* One step of beam search. */
#include <inttypes.h>

#include "cpu/batch.h"
#include "cpu/check.h"
#include "cpu/cuts.h"
#include "cpu/mass.h"

typedef struct step {
    const double *scores;
    int64_t k;
    lk_extension *extensions;
} step;

static void pad(const lk_row *row, const step *out, int64_t from) {
    for (int64_t i = from; i < out->k; i++)
        out->extensions[row->index * out->k + i] = (lk_extension){-INFINITY, -INFINITY, -1, -1};
}

static void mark(const lk_row *row, const void *out) { pad(row, out, 0); }

static lk_status check(lk_call *call, const void *arguments) {
    const step *out = arguments;
    if (out->k < 1 || out->k > LK_MAX_VOCABULARY)
        return lk_refuse(call, -1, "k must be in [1, %d], got %" PRId64, LK_MAX_VOCABULARY, out->k);
    if (lk_check_warm(call) || lk_check_scores(call, out->scores)) return LK_BAD_ARGUMENT;
    return lk_check_pointer(call, out->extensions, "extensions");
}

static lk_status extend_row(lk_row *row, const void *arguments) {
    const step *out = arguments;
    lk_row_open_unadjusted(row);
    lk_status status = lk_row_scan(row);
    if (status != LK_OK) return status;
    lk_pool pool = lk_pool_of(row);
    lk_apply_settings(&pool);
    bool uncut = lk_pool_is_whole(&pool);
    if (!uncut) lk_pool_list(&pool);
    double temperature = pool.temperature;
    double log_total = log(uncut ? lk_reported_total(row, temperature) : lk_pool_mass(&pool).total);
    if (lk_pool_is_empty(&pool)) return LK_ROW_CHANGED;

    /* Log-probabilities are y on another scale, so adjusting them needs no row written. */
    double best = pool.best;
    row->zero = best + temperature * log_total;
    row->unit = temperature;
    if (!uncut) lk_row_keep_only(row, row->scratch.ids, pool.count);
    lk_row_apply_adjustments(row);
    if (row->live) status = lk_row_scan(row);
    if (status != LK_OK && status != LK_ROW_EMPTY) return status;

    pool = lk_pool_of(row);
    size_t count = status == LK_OK ? lk_pool_peek(&pool, (size_t)out->k) : 0;
    for (size_t i = 0; i < count; i++) {
        lk_token token = row->scratch.ranked[i];
        double logprob = lk_log_weight(token.y, best, temperature) - log_total;
        out->extensions[row->index * out->k + (int64_t)i] =
            (lk_extension){out->scores[row->index] + logprob, logprob, row->index, token.id};
    }
    pad(row, out, (int64_t)count);
    return LK_OK;
}

static int best_first(const void *left, const void *right) {
    const lk_extension *a = left, *b = right;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    /* As unsigned, the padding's -1 comes last. */
    if (a->beam != b->beam) return (uint64_t)a->beam < (uint64_t)b->beam ? -1 : 1;
    return (a->token > b->token) - (a->token < b->token);
}

lk_status lk_beam_step(lk_call *call, const double *scores, int64_t k, lk_extension *extensions) {
    static const lk_kernel kernel = {check, extend_row, mark};
    lk_status status = lk_run(call, &kernel, &(step){scores, k, extensions});
    if (status != LK_BAD_ARGUMENT && call->rows.count)
        qsort(extensions, (size_t)(call->rows.count * k), sizeof *extensions, best_first);
    return status;
}
