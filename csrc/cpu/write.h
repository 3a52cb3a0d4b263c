/* Writing a row's values out. Each function may write over the row that it reads. */
#pragma once

#include "candidates.h"

/* One row of output: element 0 is the row's first id. */
typedef struct lk_output_row {
    void *data;
    lk_dtype dtype;
} lk_output_row;

static inline lk_output_row lk_output_row_of(const lk_row *row, const lk_output *out) {
    return (lk_output_row){lk_row_start(&out->layout, row->index), out->dtype};
}

/* Fills the output from token `first` to the end of its width. */
void lk_fill(const lk_row *row, lk_output_row out, int32_t first, double value);

/* An opened row's y. Reads it just once, and so validates it only afterwards. */
lk_status lk_write_values(lk_row *row, lk_output_row out);
/* The survivors' y, and -inf for the rest. */
lk_status lk_write_candidates(lk_row *row, lk_candidates *candidates, lk_output_row out);
/* A scanned row's log-probabilities, plus `shift`. */
void lk_write_logprobs(const lk_row *row, double temperature, double shift, lk_output_row out);
