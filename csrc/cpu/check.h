/* Refusing the bad arguments of a call. */
#pragma once

#include <stdbool.h>

#include "common/complain.h"

#define lk_refuse(call, row, ...)                                                                  \
    ((call)->error_row = (row), lk_complain((call)->error, __VA_ARGS__))

bool lk_shape_is_valid(const lk_rows *rows);
lk_status lk_check_call(lk_call *call);

/* For the kernels' own arguments, once the call has passed. */
lk_status lk_check_pointer(lk_call *call, const void *pointer, const char *name);
lk_status lk_check_output(lk_call *call, const void *output);
lk_status lk_check_report(lk_call *call, const lk_report *report);
lk_status lk_check_targets(lk_call *call, const int64_t *targets, const int64_t *ignore_index);
lk_status lk_check_targets_of_any_shard(lk_call *call, const int64_t *targets,
                                        int64_t ignore_index);
lk_status lk_check_uniform(lk_call *call, int64_t row, double uniform);
lk_status lk_check_mixture(lk_call *call);
lk_status lk_check_scores(lk_call *call, const double *scores);
lk_status lk_check_draft_tokens(lk_call *call, const int64_t *tokens, int64_t length);
/* Makes room in the row's sampler for this many tokens, and refuses one that an earlier row had. */
lk_status lk_check_room(lk_call *call, int64_t row, size_t count);
/* For the kernels that have no meaning at temperature 0. */
lk_status lk_check_warm(lk_call *call);
