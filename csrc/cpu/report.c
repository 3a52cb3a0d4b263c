#include "report.h"

#include "mass.h"

static void pad(const lk_report *out, int64_t from, double value) {
    for (int64_t i = from; i < out->k; i++) {
        out->ids[i] = -1;
        if (out->values) out->values[i] = value;
    }
}

void lk_mark_report(lk_report *out) {
    out->logprob = NAN;
    out->rank = -1;
    pad(out, 0, NAN);
}

bool lk_write_top(lk_pool *pool, const double *log_total, const lk_report *out) {
    if (!out->k) return true;
    size_t count = lk_pool_peek(pool, (size_t)out->k);
    for (size_t i = 0; i < count; i++) {
        lk_token token = pool->row->scratch.ranked[i];
        out->ids[i] = token.id;
        if (log_total) token.y = lk_log_weight(token.y, pool->best, pool->temperature) - *log_total;
        if (out->values) out->values[i] = token.y;
    }
    pad(out, (int64_t)count, -INFINITY);
    return count > 0;
}

static int64_t rank_of(lk_pool pool, lk_token token) {
    const lk_scratch *scratch = &pool.row->scratch;
    if (!(token.y > -INFINITY)) return -1;
    if (!pool.listed) lk_pool_floor(&pool, token.y);
    lk_pool_list(&pool);
    int64_t rank = 1;
    for (size_t i = 0; i < pool.count; i++)
        rank += lk_ranks_before(pool.row, (lk_token){scratch->y[i], scratch->ids[i], 0}, token);
    return rank;
}

bool lk_write_report(lk_pool *pool, lk_token token, lk_report *out) {
    double log_total = log(lk_pool_is_whole(pool) ? lk_reported_total(pool->row, pool->temperature)
                                                  : lk_pool_mass(pool).total);
    out->logprob = lk_log_weight(token.y, pool->best, pool->temperature) - log_total;
    out->rank = rank_of(*pool, token);
    return lk_write_top(pool, &log_total, out);
}
