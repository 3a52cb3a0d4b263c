/* Finding a row, and its end. */
#pragma once

#include "inline.h"
#include "logitkit.h"

LK_INLINE char *lk_row_start(const lk_layout *layout, int64_t row) {
    return (char *)layout->data + (layout->offsets ? layout->offsets[row] : row * layout->stride);
}

/* `end`, or the vocab_size of the rows or the settings if that is less. */
LK_INLINE int64_t lk_end_of_tokens(const lk_rows *rows, const lk_settings *settings, int64_t end) {
    if (rows->vocab_size && rows->vocab_size < end) end = rows->vocab_size;
    return settings->vocab_size && settings->vocab_size < end ? settings->vocab_size : end;
}
