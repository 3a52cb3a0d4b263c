/* Opening a row: merging its buffers, and applying its masks, biases and sampler's history. */
#pragma once

#include "mass.h"

/* Reads the mask and biases, and nothing of the dense tokens. */
void lk_row_open(lk_row *row);
/* The same in two steps, with any scans between. */
void lk_row_open_unadjusted(lk_row *row);
void lk_row_apply_adjustments(lk_row *row);
/* Before any adjustment: bans all other tokens. */
void lk_row_keep_only(lk_row *row, const int32_t *ids, size_t count);
/* Opens one of the buffers as if it were alone. */
void lk_row_open_buffer(lk_row *row, int64_t buffer);

static inline lk_status lk_row_read(lk_row *row) {
    lk_row_open(row);
    return lk_row_scan(row);
}

static inline lk_status lk_row_read_for_mass(lk_row *row, double temperature, bool total_only) {
    lk_row_open(row);
    return lk_row_scan_for_mass(row, temperature, total_only);
}
