/* Whether one token survives top-p on the whole row, without finding the cut. */
#pragma once

#include "row.h"

typedef enum lk_verdict { LK_INSIDE, LK_OUTSIDE, LK_TOO_CLOSE } lk_verdict;

typedef struct lk_nucleus {
    const lk_row *row;
    double top_p, temperature;
    lk_curve curve;
    lk_interval total; /* what the tests so far have shown of the row's weight */
    bool total_summed;
} lk_nucleus;

/* False if float32 cannot follow the row. */
bool lk_nucleus_open(lk_nucleus *nucleus, const lk_row *row, double top_p, double temperature);
lk_verdict lk_nucleus_test(lk_nucleus *nucleus, lk_token token);
