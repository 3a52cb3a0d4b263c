/* One step of a row's sampler: from the row to the candidates that are drawn from. */
#pragma once

#include "candidates.h"

typedef struct lk_step {
    lk_candidates candidates;
    /* Where mirostat and adaptive-p measure the token's probability, and their total weight. */
    lk_candidates measured;
    double total;
} lk_step;

/* A caller that only draws with some noise gives it. The candidates may then be the winner alone.
 */
lk_status lk_begin_step(lk_row *row, const lk_noise *noise, lk_step *step);
/* The token is one of the candidates, whose list must still be whole. */
double lk_mu_after(const lk_step *step, lk_token token);
