/* What a sampler's history does to a row. The work follows the tokens touched. */
#pragma once

#include "candidates.h"

/* On an opened row: the sampler's biases, its bans, and the penalties that precede all cuts. */
void lk_apply_history(lk_row *row);
/* Penalties or DRY, where the order puts them after a cut or the temperature. */
void lk_penalise_candidates(lk_candidates *candidates, lk_stage stage);
