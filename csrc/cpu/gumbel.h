/* The Gumbel-max draw. */
#pragma once

#include "candidates.h"

/* The winner among the tokens that rank before the limit, as the best candidate must; id -1 if
 * there are none. A list is left as it is. */
lk_token lk_gumbel_max_before(lk_candidates candidates, const lk_noise *noise,
                              lk_shard_token limit);

/* The winner among a whole row's tokens with a y in [floor, ceiling). Its id is -1 if float32
 * cannot follow the row, or if they all score under LK_LEAST_WINNING_SCORE. */
lk_token lk_gumbel_max_between(lk_candidates whole, const lk_noise *noise, double floor,
                               double ceiling);

static inline lk_token lk_gumbel_max(lk_candidates candidates, const lk_noise *noise) {
    return lk_gumbel_max_before(candidates, noise, LK_NO_TOKEN);
}
