#include "check.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "row.h"

lk_status lk_refuse(lk_call *call, int64_t row, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(call->error, sizeof call->error, format, values);
    va_end(values);
    call->error_row = row;
    return LK_BAD_ARGUMENT;
}

static int64_t full_width_of(const lk_rows *rows) {
    return rows->full_width ? rows->full_width : rows->first_id + rows->width;
}

static bool within(int64_t value, int64_t least, int64_t most) {
    return value >= least && value <= most;
}

bool lk_shape_is_valid(const lk_rows *rows) {
    return rows->size == sizeof *rows && within(rows->count, 0, INT64_MAX / 2) &&
           within(rows->buffer_count, 1, LK_MAX_BUFFERS) &&
           within(rows->width, 1, LK_MAX_VOCABULARY) &&
           within(rows->first_id, 0, LK_MAX_VOCABULARY) &&
           within(full_width_of(rows), rows->first_id + rows->width, LK_MAX_VOCABULARY) &&
           within(rows->vocab_size, 0, full_width_of(rows));
}

lk_status lk_check_pointer(lk_call *call, const void *pointer, const char *name) {
    return pointer || !call->rows.count ? LK_OK : lk_refuse(call, -1, "%s is NULL", name);
}

static lk_status check_buffers(lk_call *call) {
    const lk_rows *rows = &call->rows;
    if (rows->size != sizeof *rows) return lk_refuse(call, -1, "rows.size is not its sizeof");
    if (!lk_shape_is_valid(rows))
        return lk_refuse(call, -1,
                         "logits must have 1 to %d tokens a row and 1 to %d buffers, got %" PRId64
                         " rows of %" PRId64 " from id %" PRId64 " in %" PRId64,
                         LK_MAX_VOCABULARY, LK_MAX_BUFFERS, rows->count, rows->width,
                         rows->first_id, rows->buffer_count);
    if (rows->device != LK_CPU) return lk_refuse(call, -1, "device must be LK_CPU");
    if (!rows->buffers) return lk_refuse(call, -1, "buffers is NULL");
    bool any_weight = false;
    for (int64_t i = 0; i < rows->buffer_count; i++) {
        const lk_buffer *buffer = &rows->buffers[i];
        if (!isfinite(buffer->weight))
            return lk_refuse(call, -1, "weights must be finite, got %g", buffer->weight);
        if (buffer->weight == 0) continue;
        any_weight = true;
        if ((unsigned)buffer->dtype > LK_FLOAT64) return lk_refuse(call, -1, "dtype is unknown");
        if (lk_check_pointer(call, buffer->layout.data, "a buffer's data")) return LK_BAD_ARGUMENT;
    }
    return any_weight ? LK_OK : lk_refuse(call, -1, "weights must not all be 0");
}

static lk_status check_settings(lk_call *call, const lk_settings *settings, int64_t row) {
    if (settings->size != sizeof *settings)
        return lk_refuse(call, row, "settings.size is not its sizeof: use lk_default_settings");
#define LK_CHECK(kind, name, fallback, least, most, range, ...)                                    \
    if (settings->name != (fallback) &&                                                            \
        !((double)settings->name >= (least) && (double)settings->name <= (most)))                  \
        return lk_refuse(call, row, #name " must be " range ", got %g", (double)settings->name);
    LK_SETTINGS(LK_CHECK)
#undef LK_CHECK
    if (settings->vocab_size > full_width_of(&call->rows))
        return lk_refuse(call, row, "vocab_size must be in [1, %" PRId64 "], got %" PRId64,
                         full_width_of(&call->rows), settings->vocab_size);
    return LK_OK;
}

static lk_status check_mask(lk_call *call) {
    const lk_mask *mask = &call->rows.mask;
    if (mask->kind == LK_MASK_NONE) return LK_OK;
    int64_t vocabulary = full_width_of(&call->rows), words = (vocabulary + 31) / 32, used = 0;
    if (mask->kind == LK_MASK_BITS) {
        if (!within(mask->length, 1, words))
            return lk_refuse(call, -1,
                             "a mask of 32-bit integers is a bitmask and must have 1 to %" PRId64
                             " words a row, got %" PRId64 "; pass booleans for a flag per token",
                             words, mask->length);
    } else if (mask->kind == LK_MASK_BYTES) {
        for (int64_t i = 0; i < call->settings_count; i++) {
            int64_t size = lk_end_of_tokens(&call->rows, &call->settings[i], vocabulary);
            used = size > used ? size : used;
        }
        if (mask->length != vocabulary && mask->length != used)
            return lk_refuse(call, -1,
                             "a boolean mask must be as long as the row (%" PRId64
                             ") or vocab_size, got %" PRId64,
                             vocabulary, mask->length);
    } else {
        return lk_refuse(call, -1, "mask.kind is unknown");
    }
    return lk_check_pointer(call, mask->layout.data, "the mask's data");
}

static lk_status check_biases(lk_call *call) {
    const lk_rows *rows = &call->rows;
    if (rows->bias_count < 0 || (rows->bias_count && !rows->biases))
        return lk_refuse(call, -1, "biases must point to bias_count entries");
    for (int64_t row = 0; rows->bias_starts && row < rows->count; row++)
        if (rows->bias_starts[row] < 0 ||
            !within(rows->bias_starts[row + 1], rows->bias_starts[row], rows->bias_count))
            return lk_refuse(call, row, "bias_starts must rise from 0 to at most bias_count");
    for (int64_t i = 0; i < rows->bias_count; i++) {
        lk_bias bias = rows->biases[i];
        if (!within(bias.id, 0, full_width_of(rows) - 1))
            return lk_refuse(call, -1, "logit_bias ids must be in [0, %" PRId64 "), got %" PRId64,
                             full_width_of(rows), bias.id);
        if (!(bias.offset < INFINITY))
            return lk_refuse(call, -1, "logit_bias[%" PRId64 "] must be finite or -inf, got %g",
                             bias.id, bias.offset);
    }
    return LK_OK;
}

lk_status lk_check_call(lk_call *call) {
    if (check_buffers(call)) return LK_BAD_ARGUMENT;
    int64_t count = call->settings_count;
    if (!call->settings || (count != 1 && count != call->rows.count))
        return lk_refuse(call, -1, "settings must be one for all rows, or one per row");
    for (int64_t row = 0; row < count; row++)
        if (check_settings(call, &call->settings[row], count > 1 ? row : -1))
            return LK_BAD_ARGUMENT;
    return check_mask(call) || check_biases(call) ? LK_BAD_ARGUMENT : LK_OK;
}

lk_status lk_check_output(lk_call *call, const void *output) {
    const lk_output *out = output;
    if (!out || (out->dtype != LK_FLOAT32 && out->dtype != LK_FLOAT64))
        return lk_refuse(call, -1, "out must be float32 or float64");
    return LK_OK;
}

lk_status lk_check_warm(lk_call *call) {
    for (int64_t row = 0; row < call->settings_count; row++)
        if (call->settings[row].temperature == 0)
            return lk_refuse(call, call->settings_count > 1 ? row : -1,
                             "temperature must be finite and > 0 here, got 0");
    return LK_OK;
}
