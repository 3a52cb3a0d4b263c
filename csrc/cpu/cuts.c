#include "cuts.h"

void lk_apply_cuts(lk_pool *pool, const lk_settings *settings) {
    if (settings->temperature == 0) {
        lk_pool_top_k(pool, 1);
        return;
    }
    if (!settings->temperature_last) pool->temperature = settings->temperature;
    if (settings->top_k > 0) lk_pool_top_k(pool, (size_t)settings->top_k);
    lk_pool_top_p(pool, settings->top_p);
    if (settings->min_p > 0)
        lk_pool_floor(pool, lk_least_with_weight(settings->min_p, pool->best, pool->temperature));
    pool->temperature = settings->temperature;
}
