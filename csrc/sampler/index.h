/* Numbers pairs of integers in the order that they come, and finds them again by hashing. */
#pragma once

#include <stdint.h>

#include "array.h"

typedef struct lk_index_entry {
    uint32_t first, second;
    int32_t next; /* in its bucket; -1 at the end */
} lk_index_entry;

typedef struct lk_index {
    LK_ARRAY(lk_index_entry) entries;
    LK_ARRAY(int32_t) buckets;
} lk_index;

static inline int32_t *lk_index_bucket(const lk_index *index, uint32_t first, uint32_t second) {
    uint64_t hash = ((uint64_t)first << 32 | second) * 0x9E3779B97F4A7C15u;
    hash = (hash ^ hash >> 32) * 0x9E3779B97F4A7C15u;
    return &index->buckets.items[(hash >> 32) * index->buckets.count >> 32];
}

/* -1 if the pair is not there. */
static inline int32_t lk_index_find(const lk_index *index, uint32_t first, uint32_t second) {
    const lk_index_entry *entries = index->entries.items;
    int32_t at = *lk_index_bucket(index, first, second);
    while (at >= 0 && (entries[at].first != first || entries[at].second != second))
        at = entries[at].next;
    return at;
}

static inline void lk_index_add(lk_index *index, uint32_t first, uint32_t second) {
    int32_t *bucket = lk_index_bucket(index, first, second);
    index->entries.items[index->entries.count] = (lk_index_entry){first, second, *bucket};
    *bucket = (int32_t)index->entries.count++;
}

/* Removes the newest pair, which heads its bucket. */
static inline lk_index_entry lk_index_pop(lk_index *index) {
    lk_index_entry entry = index->entries.items[--index->entries.count];
    *lk_index_bucket(index, entry.first, entry.second) = entry.next;
    return entry;
}

static inline bool lk_index_reserve(lk_index *index, size_t wanted) {
    if (!LK_RESERVE(index->entries, wanted)) return false;
    if (index->buckets.count >= wanted) return true;
    if (!LK_RESERVE(index->buckets, wanted)) return false;
    index->buckets.count = index->buckets.capacity;
    memset(index->buckets.items, 0xff, index->buckets.count * sizeof(int32_t));
    size_t count = index->entries.count;
    index->entries.count = 0;
    for (size_t i = 0; i < count; i++)
        lk_index_add(index, index->entries.items[i].first, index->entries.items[i].second);
    return true;
}
