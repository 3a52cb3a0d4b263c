#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "logitkit.h"

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: failed on %s: %s\n", __FILE__, __LINE__, lk_isa(),             \
                    #condition);                                                                   \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

/* A call on these buffers, with exactly the scratch that it asks for. Free call.scratch. */
static inline lk_call new_call(const lk_buffer *buffers, int64_t buffer_count, int64_t count,
                               int64_t width, int64_t first_id, const lk_settings *settings) {
    lk_call call = lk_call_on(buffers, count, width);
    call.rows.buffer_count = buffer_count;
    call.rows.first_id = first_id;
    call.settings = settings;
    call.scratch_size = lk_scratch_size(&call.rows);
    call.scratch = malloc(call.scratch_size);
    return call;
}
