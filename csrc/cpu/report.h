/* The best candidates, and one token's log-probability and rank among them. These cut the rest. */
#pragma once

#include "candidates.h"
#include "common/request.h"

/* Where one row's k best tokens go. `values` may be NULL. */
typedef struct lk_top_list {
    int64_t k, *ids;
    void *values;
    lk_dtype dtype;
} lk_top_list;

lk_top_list lk_top_list_of(const lk_results *results, int64_t row);

/* The k best, as y, or as log-probabilities given the log of their total weight. False if the row
 * has changed. */
bool lk_write_top(lk_candidates *candidates, const double *log_total, lk_top_list out);
bool lk_write_report(lk_candidates *candidates, lk_token token, lk_report *out);
/* Writes -1 and NaN to a refused row's results and report. */
void lk_mark_results(const lk_request *request, int64_t row);
