/* The Gumbel-max draw. */
#pragma once

#include "pool.h"

/* The winner among the tokens that rank before the limit, as the pool's best must; id -1 if the
 * pool is empty. A list is left as it is. */
lk_token lk_race_before(lk_pool pool, const lk_noise *noise, lk_shard_token limit);

static inline lk_token lk_race(lk_pool pool, const lk_noise *noise) {
    return lk_race_before(pool, noise, LK_NO_TOKEN);
}
