/* Running a row's stages on its pool. */
#pragma once

#include "pool.h"

/* The row's sampler's stages if it has one, or else its settings. */
void lk_apply_cuts(lk_pool *pool);
/* The temperature and cuts of lk_settings, in the contract's order. */
void lk_apply_settings(lk_pool *pool);
/* Of a sampler's stages, only the leading cuts. */
void lk_apply_leading_cuts(lk_pool *pool);
