/* Finding a draw's winner without its survivors, for stages that would weigh or list a whole row.
 *
 * Each takes whole candidates, and gives the token that the exact stage and the draw would give, or
 * id -1 if the estimates leave that open. */
#pragma once

#include "candidates.h"

/* The candidates have the temperature of the cut, and `temperature` is that of the draw. */
lk_token lk_typical_winner(lk_candidates whole, double share, double temperature,
                           const lk_noise *noise);
lk_token lk_dynamic_winner(lk_candidates whole, const lk_sampler_config *config,
                           const lk_noise *noise);
/* `total` is the row's exact weight. The token has its y from before the stage. */
lk_token lk_adaptive_winner(lk_candidates whole, double total, double aim, const lk_noise *noise);
