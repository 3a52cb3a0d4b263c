/* lk_summarise: one shard of the vocabulary, reduced to a summary and a list of tokens. */
#pragma once

#include "gumbel.cuh"
#include "open.cuh"
#include "report.cuh"

/* The shard's winner among the tokens before its limit, with top-p off. Sets `mass_before`. */
DEVICE Token shard_winner(lk_shard_summary &summary) {
    Candidates candidates = whole_row(row.settings.temperature);
    if (job.limits) {
        const lk_shard_token limit = unpack<lk_shard_token>(job.limits)[row.index];
        candidates.last = {limit.y, (int)limit.id, true};
        if (!is_within(first_token(), candidates.last)) return NO_TOKEN;
        summary.mass_before = exact_mass(candidates.last, summary.temperature).total;
    }
    /* The whole row's best is no less than the shard's, so this cuts none of its survivors. */
    if (const double min_p = row.settings.min_p; min_p > 0)
        keep_within(candidates,
                    {lk_least_with_weight(min_p, row.best, summary.temperature), ANY_ID, 0});
    return gumbel_max(candidates);
}

/* `is_valid` is false for a row with NaN, +inf or a bad argument. */
NOINLINE void write_shard_summary(bool is_valid) {
    lk_shard_summary summary = {
        is_valid ? INFINITY : 2.0 * LK_MAX_VOCABULARY, -INFINITY, shard_temperature(row), 0, 0,
        row.target == IGNORED ? INFINITY : -INFINITY};
    Token *tokens = top_list(), winner = NO_TOKEN, last = WHOLE_ROW;
    int count = 0;
    if (row.status == VALID && is_valid && row.best > -INFINITY) {
        summary.best = row.best;
        summary.target = y_at(row.target);
        if (shard_is_weighed(job, row))
            summary.mass = fmax(reported_mass(summary.temperature).total, 1.0);
        const int64_t wanted = !job.draws                      ? job.k
                               : row.settings.temperature == 0 ? 1
                                                               : row.settings.top_k;
        if (row.uses_noise)
            winner = shard_winner(summary);
        else if (job.k)
            count =
                list_first(wanted < job.k ? (int)wanted : job.k, last, tokens, max(job.k, LK_LIST));
    }
    const int64_t size = sizeof summary + job.k * (int64_t)sizeof(lk_shard_token);
    lk_shard_summary *out = (lk_shard_summary *)((char *)job.numbers + row.index * size);
    if (!thread()) *out = summary;
    for (int i = thread(); i < job.k; i += LK_THREADS) {
        const Token token = i < count ? tokens[i] : i ? NO_TOKEN : winner;
        const double x = token.id >= 0 && row.cap > 0 ? x_at(token.id) : 0;
        ((lk_shard_token *)(out + 1))[i] = {(double)token.id, token.y, x};
    }
}
