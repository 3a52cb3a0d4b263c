/* The survivors. Every cut keeps a start of the ranking, so one bound describes them. */
#pragma once

#include "select.cuh"

struct Pool {
    Token last;         /* its id is -1 if the row has changed since the scan */
    int listed;         /* the survivors are the first this many of the list, in order; or 0 */
    double temperature; /* so far */
    double top_p;       /* under 1 if this cut of the whole row is left for the race to test */
};

DEVICE bool is_whole(const Pool &pool) { return pool.last.y == -INFINITY && pool.last.id >= 0; }

DEVICE void keep_listed(Pool &pool, int count) {
    pool.listed = count;
    pool.last = count ? list[count - 1] : NO_TOKEN;
}

OUTLINED void keep_within(Pool &pool, Token bound) {
    if (pool.listed) {
        int count = 0;
        for (int start = 0; start < pool.listed; start += LK_THREADS) {
            int i = start + thread();
            count += __syncthreads_count(i < pool.listed && is_within(list[i], bound));
        }
        keep_listed(pool, count);
    } else if (bound.id < 0 || bound.id == pool.last.id || ranks_before(bound, pool.last)) {
        pool.last = bound;
    }
}

OUTLINED double pool_mass(const Pool &pool, bool exactly) {
    if (!pool.listed)
        return !exactly && is_whole(pool) ? reported_mass(pool.temperature).total
                                          : exact_mass(pool.last, pool.temperature).total;
    double own = 0;
    for (int i = thread(); i < pool.listed; i += LK_THREADS)
        own += weight_of(list[i].y, pool.temperature);
    return block_sum(own);
}

/* The first token up to `last` whose running weight reaches a share of theirs. */
OUTLINED Token token_at_share(Token last, double temperature, double share, bool strictly) {
    double total = exact_mass(last, temperature).total, target = share * total;
    /* Lighter tokens together weigh less than what follows the target. */
    double light = fmax((total - target) / 2 / (row.end - row.begin), exp(-LK_NOISE_REACH));
    return first_reaching(lk_least_with_weight(light, row.best, temperature), last, temperature,
                          target, strictly);
}

DEVICE void cut_top_k(Pool &pool, int64_t k) {
    if (k >= row.end - row.begin) return;
    if (pool.listed)
        keep_listed(pool, min(pool.listed, (int)k));
    else
        pool.listed = list_first((int)k, pool.last, list, LK_LIST);
}

DEVICE void cut_top_p(Pool &pool, double share, bool lazily) {
    if (pool.listed)
        keep_listed(pool, cross_list(pool.listed, pool.temperature, share, 0, false) + 1);
    else if (lazily && is_whole(pool) && table_has_mass(pool.temperature))
        pool.top_p = share;
    else
        pool.last = token_at_share(pool.last, pool.temperature, share, false);
}

OUTLINED Pool cut(bool lazily) {
    const lk_settings &settings = row.settings;
    Pool pool = {WHOLE_ROW, 0, 1, 1};
    if (settings.temperature == 0) {
        pool.last = first_token();
        return pool;
    }
    for (uint32_t order = row.order; order && pool.last.id >= 0; order >>= 8) {
        uint32_t stage = order & 255;
        if (stage == LK_STAGE_temperature) pool.temperature = settings.temperature;
        if (stage == LK_STAGE_top_k && settings.top_k > 0) cut_top_k(pool, settings.top_k);
        if (stage == LK_STAGE_top_p && settings.top_p < 1) cut_top_p(pool, settings.top_p, lazily);
        if (stage == LK_STAGE_min_p && settings.min_p > 0)
            keep_within(pool, {lk_least_with_weight(settings.min_p, row.best, pool.temperature),
                               ANY_ID, 0});
    }
    return pool;
}
