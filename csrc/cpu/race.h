/* The Gumbel-max draw. */
#pragma once

#include "pool.h"

/* The winner's id, or -1 if the row has changed since the scan. */
int32_t lk_race(lk_pool *pool, const lk_noise *noise);
