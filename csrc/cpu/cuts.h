/* Applying a row's settings to its pool. */
#pragma once

#include "pool.h"

void lk_apply_cuts(lk_pool *pool, const lk_settings *settings);
