/* The Gumbel-max draw. */
#pragma once

#include "candidates.h"

/* The winner among the tokens that rank before the limit, as the best candidate must; id -1 if
 * there are none. A list is left as it is. */
lk_token lk_gumbel_max_before(lk_candidates candidates, const lk_noise *noise,
                              lk_shard_token limit);

static inline lk_token lk_gumbel_max(lk_candidates candidates, const lk_noise *noise) {
    return lk_gumbel_max_before(candidates, noise, LK_NO_TOKEN);
}
