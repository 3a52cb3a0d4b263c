/* One thread's working arrays, carved out of the caller's scratch. */
#pragma once

#include <stdint.h>

#include "logitkit.h"

typedef struct lk_member {
    const char *data; /* the row's first column */
    int64_t stride;
    lk_dtype dtype;
    double weight;
} lk_member;

typedef struct lk_token {
    double y;
    int32_t id;
    int32_t index; /* its place in the list that it came from */
} lk_token;

/* X(type, name, entries), where a row has `blocks` blocks and `tokens` tokens, both padded so that
 * vector loops may run past the end. */
#define LK_SCRATCH_ARRAYS(X)                                                                       \
    X(lk_member, members, buffers)                                                                 \
    X(float, maxima, blocks)                                                                       \
    X(float, bounds, blocks)                                                                       \
    X(float, ceilings, blocks)                                                                     \
    X(int32_t, open_blocks, blocks)                                                                \
    X(uint64_t, live, blocks)                                                                      \
    X(float, keys, tokens)                                                                         \
    X(int32_t, ids, tokens)                                                                        \
    X(double, y, tokens)                                                                           \
    X(double, saved_y, tokens)                                                                     \
    X(double, weights, tokens)                                                                     \
    X(int32_t, sparse_ids, tokens)                                                                 \
    X(double, sparse_y, tokens)                                                                    \
    X(double, sparse_weights, tokens)                                                              \
    X(int32_t, sparse_slots, tokens)                                                               \
    X(lk_token, ranked, tokens)                                                                    \
    X(lk_token, spare, tokens)

typedef struct lk_scratch {
#define LK_FIELD(type, name, entries) type *name;
    LK_SCRATCH_ARRAYS(LK_FIELD)
#undef LK_FIELD
} lk_scratch;

/* Lays the arrays out from `start`, a multiple of 64, and returns their size in bytes. */
static inline size_t lk_scratch_carve(lk_scratch *scratch, uintptr_t start, const lk_rows *rows) {
    /* With counts that fill whole cache lines, the compiler folds the size into three products. */
    size_t buffers = ((size_t)rows->buffer_count + 1) & ~(size_t)1, used = 0;
    size_t tokens = ((size_t)(rows->first_id + rows->width) + 256 + 15) & ~(size_t)15;
    size_t blocks = (tokens / 64 + 128 + 15) & ~(size_t)15;
    _Static_assert(sizeof(lk_member) == 32, "two fill a cache line");
#define LK_PLACE(type, name, entries)                                                              \
    scratch->name = (type *)(start + used);                                                        \
    used += entries * sizeof(type);
    LK_SCRATCH_ARRAYS(LK_PLACE)
#undef LK_PLACE
    return used;
}
