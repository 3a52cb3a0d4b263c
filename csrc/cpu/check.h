/* Refusing bad arguments, in words. */
#pragma once

#include <stdbool.h>

#include "logitkit.h"

/* Writes the call's error, and returns LK_BAD_ARGUMENT. */
__attribute__((format(printf, 3, 4), cold)) lk_status lk_refuse(lk_call *call, int64_t row,
                                                                const char *format, ...);

bool lk_shape_is_valid(const lk_rows *rows);
lk_status lk_check_call(lk_call *call);
lk_status lk_check_pointer(lk_call *call, const void *pointer, const char *name);
lk_status lk_check_output(lk_call *call, const void *output);
/* For the kernels that have no meaning at temperature 0. */
lk_status lk_check_warm(lk_call *call);
