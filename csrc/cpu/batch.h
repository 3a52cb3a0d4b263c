/* Running a kernel over the rows of a call. */
#pragma once

#include "row.h"
#include "sampler/sampler.h"

typedef struct lk_kernel {
    /* Refuses what lk_check_call does not know of. */
    lk_status (*check)(lk_call *call, const void *arguments);
    /* Opens and processes one row. */
    lk_status (*run)(lk_row *row, const void *arguments);
    /* Marks the outputs of a refused row. */
    void (*mark)(const lk_row *row, const void *arguments);
} lk_kernel;

/* One thread runs each group of consecutive rows, in order. */
lk_status lk_run_in_groups(lk_call *call, const lk_kernel *kernel, const void *arguments,
                           int64_t group);

static inline lk_status lk_run(lk_call *call, const lk_kernel *kernel, const void *arguments) {
    return lk_run_in_groups(call, kernel, arguments, 1);
}

static inline const lk_settings *lk_settings_of(const lk_call *call, int64_t row) {
    if (call->samplers) return &call->samplers[row]->plan->config.settings;
    return &call->settings[call->settings_count > 1 ? row : 0];
}

static inline lk_status lk_row_read(lk_row *row) {
    lk_row_open(row);
    return lk_row_scan(row);
}
