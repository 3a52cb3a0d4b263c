/* Growing arrays. Room is made beforehand, so that changing a sampler cannot fail halfway. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define LK_ARRAY(type)                                                                             \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }

/* Returns the items, grown or not: the capacity tells which. */
static inline void *lk_grown(void *items, size_t *capacity, size_t wanted, size_t item_size) {
    size_t size = wanted + wanted / 2 + 32;
    void *moved = realloc(items, size * item_size);
    if (moved) *capacity = size;
    return moved ? moved : items;
}

#define LK_RESERVE(array, wanted)                                                                  \
    ((array).capacity >= (wanted) ||                                                               \
     ((array).items = lk_grown((array).items, &(array).capacity, wanted, sizeof *(array).items),   \
      (array).capacity >= (wanted)))

#define LK_PUSH(array) ((array).items[(array).count++])
#define LK_LAST(array) ((array).items[(array).count - 1])

/* `to` starts empty. */
#define LK_COPY(to, from)                                                                          \
    (!(from).count || (LK_RESERVE(to, (from).count) &&                                             \
                       memcpy((to).items, (from).items, (from).count * sizeof *(from).items) &&    \
                       ((to).count = (from).count)))
