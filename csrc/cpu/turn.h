/* One turn of a row's sampler: from the row to the pool that is drawn from, and then the record. */
#pragma once

#include "pool.h"

typedef struct lk_turn {
    lk_pool pool;
    /* The pool by which mirostat and adaptive-p judge the token, and its weight. */
    lk_pool judged;
    double total;
} lk_turn;

lk_status lk_begin_turn(lk_row *row, lk_turn *turn);
/* The token is one of the pool's, whose list must still be whole. */
double lk_control_after(const lk_turn *turn, lk_token token);
