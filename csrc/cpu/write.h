/* Writing a row's values out. Each function may write over the row that it reads. */
#pragma once

#include "pool.h"

/* One row of output: element 0 is the row's first id. */
typedef struct lk_line {
    void *data;
    lk_dtype dtype;
} lk_line;

static inline lk_line lk_line_of(const lk_row *row, const lk_output *out) {
    return (lk_line){lk_row_start(&out->layout, row->index), out->dtype};
}

/* Fills the line from token `first` to the end of its width. */
void lk_fill(const lk_row *row, lk_line line, int32_t first, double value);

/* An opened row's y. Reads it just once, and so judges it only afterwards. */
lk_status lk_write_values(lk_row *row, lk_line line);
/* The survivors' y, and -inf for the rest. */
lk_status lk_write_pool(lk_row *row, lk_pool *pool, lk_line line);
/* A scanned row's log-probabilities, plus `shift`. */
void lk_write_logprobs(const lk_row *row, double temperature, double shift, lk_line line);
