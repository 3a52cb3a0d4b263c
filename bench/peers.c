/* The C side of the peers: a plain read, and one llama.cpp draw. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX2__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef uint64_t chunk __attribute__((vector_size(BYTES), may_alias));

/* Touches every aligned vector of the buffer once, and does nothing else. */
uint64_t plain_read(const char *data, size_t size) {
    const chunk *at = (const chunk *)(((uintptr_t)data + BYTES - 1) & ~(uintptr_t)(BYTES - 1));
    chunk a = {0}, b = {0}, c = {0}, d = {0};
    for (; (const char *)(at + 4) <= data + size; at += 4) {
        a |= at[0];
        b |= at[1];
        c |= at[2];
        d |= at[3];
    }
    a |= b | c | d;
    uint64_t all = 0;
    for (int i = 0; i < BYTES / 8; i++) all |= a[i];
    return all;
}

typedef struct candidate {
    int32_t id;
    float logit, p;
} candidate;

typedef struct candidates {
    candidate *data;
    size_t size;
    int64_t selected;
    bool sorted;
} candidates;

typedef struct chain {
    void *sampler;
    void (*apply)(void *sampler, candidates *);
    void (*accept)(void *sampler, int32_t token);
    candidate *array;
    const float *logits;
    size_t count;
} chain;

/* The steps of llama_sampler_sample, on a row that belongs to no context. */
int32_t chain_sample(const chain *peer) {
    candidate *array = peer->array;
    const float *logits = peer->logits;
    for (size_t id = 0, count = peer->count; id < count; id++)
        array[id] = (candidate){(int32_t)id, logits[id], 0};
    candidates list = {array, peer->count, -1, false};
    peer->apply(peer->sampler, &list);
    int32_t token = list.data[list.selected].id;
    peer->accept(peer->sampler, token);
    return token;
}
