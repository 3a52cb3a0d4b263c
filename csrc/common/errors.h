/* Refusing bad settings, in words. */
#pragma once

#include "logitkit.h"

#define LK_NO_MEMORY_ERROR "out of memory"

/* Writes the error, and returns LK_BAD_ARGUMENT. */
__attribute__((format(printf, 2, 3), cold)) lk_status lk_set_error(char error[LK_ERROR_SIZE],
                                                                   const char *format, ...);

#define lk_refuse(call, row, ...)                                                                  \
    ((call)->error_row = (row), lk_set_error((call)->error, __VA_ARGS__))

#define LK_CHECK_SETTING(owner, error, kind, name, fallback, least, most, range, help)             \
    if ((owner)->name != (fallback) &&                                                             \
        !((double)(owner)->name >= (least) && (double)(owner)->name <= (most)))                    \
        return lk_set_error(error, #name " must be " range ", got %g", (double)(owner)->name);

lk_status lk_check_settings(const lk_settings *settings, char error[LK_ERROR_SIZE]);
lk_status lk_check_biases(const lk_bias *biases, int64_t count, int64_t width,
                          char error[LK_ERROR_SIZE]);
