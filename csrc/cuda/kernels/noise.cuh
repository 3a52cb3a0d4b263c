/* The noise in float32, which settles all draws but the very close. */
#pragma once

#include "row.cuh"

/* A float32 score or bound is within 6e-5: a logarithm near 1 costs 1.4e-5, and the others and the
 * sums, of numbers under 128, under 1.2e-5 each. */
constexpr float SCORE_MARGIN = 2.5e-4f;
/* Each winner that fails top-p leaves, on average, 1 / e of the weight. */
constexpr int MAX_ATTEMPTS = 8;

/* -ln of a block's least exponential is at most this, which needs only its high word. */
DEVICE void draw_ceilings(const lk_noise &noise, int begin, int blocks, float *ceilings) {
#pragma unroll 1
    for (int at = 4 * thread(); (at & -LK_THREADS) < blocks; at += 4 * LK_THREADS) {
        uint32_t group = (uint32_t)(begin / LK_GROUP + block_of(at) / 4);
        lk_philox_words high = lk_noise_words(&noise, LK_BLOCK_HIGH, group);
        auto ceiling = [&](int i) {
            return -fast_log(fmaxf((float)high.word[i], 0x1p-21f) * 0x1p-38f);
        };
        *(float4 *)(ceilings + at) = {ceiling(0), ceiling(1), ceiling(2), ceiling(3)};
    }
}

DEVICE uint32_t word_of(const lk_philox_words &words, int index) {
    return index & 2 ? (index & 1 ? words.word[3] : words.word[2])
                     : (index & 1 ? words.word[1] : words.word[0]);
}

/* -ln(1 - u) for u = (word + fraction) / 2^32, from whichever of u and 1 - u holds the precision.
 */
DEVICE float approx_exponential(uint32_t word, float fraction) {
    float u = ((float)word + fraction) * 0x1p-32f;
    float far = -fast_log(((float)~word + (1 - fraction)) * 0x1p-32f);
    return u > 0x1p-5f ? far : u * fmaf(u, fmaf(u, fmaf(u, 0.25f, 1.0f / 3), 0.5f), 1);
}

/* -ln of lk_exponential_from. */
DEVICE float approx_gumbel(uint32_t high, uint32_t low, uint32_t excess, int id) {
    float first = approx_exponential(high, ((float)(low >> 12) + 0.5f) * 0x1p-20f) * (1.0f / 64);
    return -fast_log(fmaf(approx_exponential(excess, 0.5f), (id ^ low) & 63 ? 1.0f : 0.0f, first));
}

DEVICE float approx_noise_of(const lk_noise &noise, int id) {
    return approx_gumbel(word_of(lk_noise_words(&noise, LK_BLOCK_HIGH, id >> 8), id >> 6),
                         word_of(lk_noise_words(&noise, LK_BLOCK_LOW, id >> 8), id >> 6),
                         word_of(lk_noise_words(&noise, LK_TOKEN_EXCESS, id >> 2), id), id);
}

/* For a warp whose lanes have the tokens `id` and `id + 1` of one block: a Philox call each. */
DEVICE float2 approx_noise_of_pairs(const lk_noise &noise, int id) {
    uint32_t stream = lane() < 16 ? LK_TOKEN_EXCESS : lane() & 1 ? LK_BLOCK_LOW : LK_BLOCK_HIGH;
    lk_philox_words own =
        lk_noise_words(&noise, stream, (uint32_t)(lane() < 16 ? (id >> 6) * 16 + lane() : id >> 8));
    uint32_t of_block = word_of(own, id >> 6);
    uint32_t high = __shfl_sync(ALL, of_block, 16), low = __shfl_sync(ALL, of_block, 17);
#pragma unroll
    for (uint32_t &word : own.word) word = __shfl_sync(ALL, word, lane() >> 1);
    return {approx_gumbel(high, low, word_of(own, id & 2), id),
            approx_gumbel(high, low, word_of(own, (id & 2) + 1), id + 1)};
}
