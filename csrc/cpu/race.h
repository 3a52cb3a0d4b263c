/* The Gumbel-max draw. */
#pragma once

#include "pool.h"

/* The winner; id -1 if the pool is empty. A list is left as it is. */
lk_token lk_race(lk_pool pool, const lk_noise *noise);
