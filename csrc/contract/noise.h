/* Noise, version 1: one Exp(1) variate per token. Stored seeds depend on every line here. */
#pragma once

#include <math.h>

#include "philox.h"

#define LK_BLOCK 64

/* -ln E lies in (-3.2, 41), so a token this far under the best, in units of T, never wins. */
#define LK_NOISE_REACH 45.0
/* E is under 23, so the best token scores more than this. */
#define LK_LEAST_WINNING_SCORE (-3.2)

/* Each use of randomness has noise of its own. Values never change, and are never reused. */
typedef enum lk_noise_use {
    LK_USE_TOKEN = 0,
    LK_USE_XTC = 1,
    LK_USE_RATIO = 2,
    LK_USE_RESIDUAL = 3,
    LK_USE_BONUS = 4
} lk_noise_use;

typedef enum lk_noise_stream { LK_BLOCK_HIGH, LK_BLOCK_LOW, LK_TOKEN_EXCESS } lk_noise_stream;

typedef struct lk_noise {
    uint64_t seed;
    uint32_t step, sequence, use;
} lk_noise;

/* The words of indices 4 * group to 4 * group + 3. */
LK_INLINE lk_philox_words lk_noise_words(const lk_noise *noise, uint32_t stream, uint32_t group) {
    return lk_philox(group, noise->step, noise->sequence, 4 * noise->use + stream, noise->seed);
}

LK_INLINE uint32_t lk_noise_word(const lk_noise *noise, uint32_t stream, uint32_t index) {
    return lk_noise_words(noise, stream, index >> 2).word[index & 3];
}

/* The least of a block's 64 exponentials is Exp(64) and sits at a uniform place; the others exceed
 * it by fresh exponentials. */
LK_INLINE double lk_exponential_from(uint32_t high, uint32_t low, uint32_t excess, uint32_t id) {
    double first = -log1p(-((double)high * 0x1p20 + (double)(low >> 12) + 0.5) * 0x1p-52) / 64;
    if ((id & 63) == (low & 63)) return first;
    return first - log1p(-((double)excess + 0.5) * 0x1p-32);
}

LK_INLINE double lk_exponential(const lk_noise *noise, uint32_t id) {
    return lk_exponential_from(lk_noise_word(noise, LK_BLOCK_HIGH, id >> 6),
                               lk_noise_word(noise, LK_BLOCK_LOW, id >> 6),
                               lk_noise_word(noise, LK_TOKEN_EXCESS, id), id);
}

LK_INLINE double lk_uniform(const lk_noise *noise) {
    return ((double)lk_noise_word(noise, 0, 0) + 0.5) * 0x1p-32;
}

LK_INLINE uint64_t lk_fold_token(uint64_t seed, uint32_t token, uint32_t position) {
    lk_philox_words out = lk_philox(token, position, 0, 0xffffffffu, seed);
    return out.word[0] | (uint64_t)out.word[1] << 32;
}
