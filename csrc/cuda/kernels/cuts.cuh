/* The survivors. Every cut keeps a start of the ranking, so one bound describes them. */
#pragma once

#include "select.cuh"

struct Candidates {
    Token last;         /* its id is -1 if the row has changed since the scan */
    int listed;         /* the survivors are the first this many of the list, in order; or 0 */
    double temperature; /* so far */
    double top_p;       /* under 1 if this cut of the whole row is left for the draw to test */
};

DEVICE bool is_whole(const Candidates &candidates) {
    return candidates.last.y == -INFINITY && candidates.last.id >= 0;
}

DEVICE void keep_listed(Candidates &candidates, int count) {
    candidates.listed = count;
    candidates.last = count ? list[count - 1] : NO_TOKEN;
}

NOINLINE void keep_within(Candidates &candidates, Token bound) {
    if (candidates.listed) {
        int count = 0;
        for (int start = 0; start < candidates.listed; start += LK_THREADS) {
            int i = start + thread();
            count += __syncthreads_count(i < candidates.listed && is_within(list[i], bound));
        }
        keep_listed(candidates, count);
    } else if (bound.id < 0 || bound.id == candidates.last.id ||
               ranks_before(bound, candidates.last)) {
        candidates.last = bound;
    }
}

NOINLINE double candidates_mass(const Candidates &candidates, bool exactly) {
    if (!candidates.listed)
        return !exactly && is_whole(candidates)
                   ? reported_mass(candidates.temperature).total
                   : exact_mass(candidates.last, candidates.temperature).total;
    double own = 0;
    for (int i = thread(); i < candidates.listed; i += LK_THREADS)
        own += weight_of(list[i].y, candidates.temperature);
    return block_sum(own);
}

/* The first token up to `last` whose running weight reaches a share of theirs. */
NOINLINE Token token_at_share(Token last, double temperature, double share, bool strictly) {
    double total = exact_mass(last, temperature).total, target = share * total;
    /* Lighter tokens together weigh less than what follows the target. */
    double light = fmax((total - target) / 2 / (row.end - row.begin), exp(-LK_NOISE_REACH));
    return first_reaching(lk_least_with_weight(light, row.best, temperature), last, temperature,
                          target, strictly);
}

DEVICE void cut_top_k(Candidates &candidates, int64_t k) {
    if (k >= row.end - row.begin) return;
    if (candidates.listed)
        keep_listed(candidates, min(candidates.listed, (int)k));
    else
        candidates.listed = list_first((int)k, candidates.last, list, LK_LIST);
}

DEVICE void cut_top_p(Candidates &candidates, double share, bool lazily) {
    if (candidates.listed)
        keep_listed(candidates,
                    cross_list(candidates.listed, candidates.temperature, share, 0, false) + 1);
    else if (lazily && is_whole(candidates) && table_has_mass(candidates.temperature))
        candidates.top_p = share;
    else
        candidates.last = token_at_share(candidates.last, candidates.temperature, share, false);
}

NOINLINE Candidates cut(bool lazily) {
    const lk_settings &settings = row.settings;
    Candidates candidates = {WHOLE_ROW, 0, 1, 1};
    if (settings.temperature == 0) {
        candidates.last = first_token();
        return candidates;
    }
    for (uint32_t order = row.order; order && candidates.last.id >= 0; order >>= 8) {
        uint32_t stage = order & 255;
        if (stage == LK_STAGE_temperature) candidates.temperature = settings.temperature;
        if (stage == LK_STAGE_top_k && settings.top_k > 0) cut_top_k(candidates, settings.top_k);
        if (stage == LK_STAGE_top_p && settings.top_p < 1)
            cut_top_p(candidates, settings.top_p, lazily);
        if (stage == LK_STAGE_min_p && settings.min_p > 0)
            keep_within(candidates,
                        {lk_least_with_weight(settings.min_p, row.best, candidates.temperature),
                         ANY_ID, 0});
    }
    return candidates;
}
