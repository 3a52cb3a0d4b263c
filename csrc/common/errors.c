#include "errors.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

lk_status lk_set_error(char error[LK_ERROR_SIZE], const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(error, LK_ERROR_SIZE, format, values);
    va_end(values);
    return LK_BAD_ARGUMENT;
}

lk_status lk_check_settings(const lk_settings *settings, char error[LK_ERROR_SIZE]) {
    if (settings->size != sizeof *settings)
        return lk_set_error(error, "settings.size is not its sizeof: use lk_default_settings");
#define LK_CHECK(...) LK_CHECK_SETTING(settings, error, __VA_ARGS__)
    LK_SETTINGS(LK_CHECK)
    return LK_OK;
}

lk_status lk_check_biases(const lk_bias *biases, int64_t count, int64_t width,
                          char error[LK_ERROR_SIZE]) {
    if (count < 0 || (count && !biases))
        return lk_set_error(error, "biases must point to bias_count entries");
    for (int64_t i = 0; i < count; i++) {
        if (biases[i].id < 0 || biases[i].id >= width)
            return lk_set_error(error, "logit_bias ids must be in [0, %" PRId64 "), got %" PRId64,
                                width, biases[i].id);
        if (!(biases[i].offset < INFINITY))
            return lk_set_error(error, "logit_bias[%" PRId64 "] must be finite or -inf, got %g",
                                biases[i].id, biases[i].offset);
    }
    return LK_OK;
}
