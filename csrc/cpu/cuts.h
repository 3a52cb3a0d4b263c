/* Running a row's stages on its candidates. */
#pragma once

#include "candidates.h"

/* The row's sampler's stages if it has one, or else its settings. */
void lk_apply_cuts(lk_candidates *candidates);
/* The temperature and cuts of lk_settings, in the contract's order. */
void lk_apply_settings(lk_candidates *candidates);
/* Of a sampler's stages, only the leading cuts. */
void lk_apply_leading_cuts(lk_candidates *candidates);
