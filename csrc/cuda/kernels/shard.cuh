/* lk_summarise: one shard of the vocabulary, reduced to a summary and a list of tokens. */
#pragma once

#include "open.cuh"
#include "race.cuh"
#include "report.cuh"

/* The shard's winner among the tokens before its limit, with top-p off. Sets `mass_before`. */
DEVICE Token shard_winner(lk_shard_summary &summary) {
    Pool pool = {WHOLE_ROW, 0, row.settings.temperature, 1};
    if (job.limits) {
        const lk_shard_token limit = unpack<lk_shard_token>(job.limits)[row.index];
        pool.last = {limit.y, (int)limit.id, true};
        if (!is_within(first_token(), pool.last)) return NO_TOKEN;
        summary.mass_before = exact_mass(pool.last, summary.temperature).total;
    }
    /* The whole row's best is no less than the shard's, so this cuts none of its survivors. */
    if (const double min_p = row.settings.min_p; min_p > 0)
        keep_within(pool, {lk_least_with_weight(min_p, row.best, summary.temperature), ANY_ID, 0});
    return race(pool);
}

/* `is_sound` is false for a row with NaN, +inf or a bad argument. */
OUTLINED void write_shard_summary(bool is_sound) {
    lk_shard_summary summary = {
        is_sound ? INFINITY : 2.0 * LK_MAX_VOCABULARY, -INFINITY, shard_temperature(row), 0, 0,
        row.target == IGNORED ? INFINITY : -INFINITY};
    Token *tokens = top_list(), winner = NO_TOKEN, last = WHOLE_ROW;
    int count = 0;
    if (row.standing == SOUND && is_sound && row.best > -INFINITY) {
        summary.best = row.best;
        summary.target = y_at(row.target);
        if (shard_is_weighed(job, row))
            summary.mass = fmax(reported_mass(summary.temperature).total, 1.0);
        const int64_t wanted = !job.draws                      ? job.k
                               : row.settings.temperature == 0 ? 1
                                                               : row.settings.top_k;
        if (row.races)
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
