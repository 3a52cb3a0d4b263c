/* Running a row's stages on its pool. */
#pragma once

#include "pool.h"

void lk_apply_cuts(lk_pool *pool);
/* Of a sampler's stages, only the leading cuts. */
void lk_apply_leading_cuts(lk_pool *pool);
