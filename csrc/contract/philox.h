/* Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). */
#pragma once

#include <stdint.h>

#include "inline.h"

#define LK_PHILOX_ROUNDS 10

/* One round on words held in the low halves of 64-bit scalars or lanes. `multiply` reads only low
 * halves, so whatever gathers in the high ones does no harm. */
#define LK_PHILOX_ROUND(type, multiply, c, seed, round)                                            \
    do {                                                                                           \
        type left = multiply((c)[0], 0xD2511F53u), right = multiply((c)[2], 0xCD9E8D57u);          \
        (c)[0] = (right >> 32) ^ (c)[1] ^ ((seed) + (uint64_t)(round) * 0x9E3779B9u);              \
        (c)[2] = (left >> 32) ^ (c)[3] ^ (((seed) >> 32) + (uint64_t)(round) * 0xBB67AE85u);       \
        (c)[1] = right;                                                                            \
        (c)[3] = left;                                                                             \
    } while (0)

typedef struct lk_philox_words {
    uint32_t word[4];
} lk_philox_words;

LK_INLINE uint64_t lk_multiply_low(uint64_t a, uint32_t b) {
#ifdef __CUDA_ARCH__ /* nvcc would make a 64-bit product of it */
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(a) : "r"((uint32_t)a), "r"(b));
    return a;
#else
    return (uint64_t)(uint32_t)a * b;
#endif
}

LK_INLINE lk_philox_words lk_philox(uint32_t c0, uint32_t c1, uint32_t c2, uint32_t c3,
                                    uint64_t seed) {
    uint64_t c[4] = {c0, c1, c2, c3};
    for (int round = 0; round < LK_PHILOX_ROUNDS; round++)
        LK_PHILOX_ROUND(uint64_t, lk_multiply_low, c, seed, round);
    lk_philox_words out = {{(uint32_t)c[0], (uint32_t)c[1], (uint32_t)c[2], (uint32_t)c[3]}};
    return out;
}
