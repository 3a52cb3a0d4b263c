/* A pool's best tokens, and one token's standing in it. These cut the pool. */
#pragma once

#include "pool.h"

/* The k best, as y, or as log-probabilities given the log of the pool's weight. False if the row
 * has changed. */
bool lk_write_top(lk_pool *pool, const double *log_total, const lk_report *out);
bool lk_write_report(lk_pool *pool, lk_token token, lk_report *out);
/* Marks a refused row. */
void lk_mark_report(lk_report *out);
