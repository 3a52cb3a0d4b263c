/* Vector Philox, and upper bounds on scores that need no logarithm. */
#pragma once

#include "approximate.h"
#include "load.h"

#define LOW_HALVES 0xffffffffu

LK_INLINE vq lane_numbers(void) {
    static const uint64_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
    return (vq)v_load(numbers);
}

/* Philox on `count` independent vectors of first counter words, which overlap in the pipeline. */
LK_INLINE void philox(const lk_noise *noise, int count, const vq *counters, const int *streams,
                      vq words[][4]) {
    UNROLL for (int i = 0; i < count; i++) {
        words[i][0] = counters[i];
        words[i][1] = (vq){0} + noise->step;
        words[i][2] = (vq){0} + noise->sequence;
        words[i][3] = (vq){0} + (4 * noise->use + (uint32_t)streams[i]);
    }
    uint64_t seed = noise->seed;
    UNROLL for (int round = 0; round < LK_PHILOX_ROUNDS; round++) {
        UNROLL for (int i = 0; i < count; i++)
            LK_PHILOX_ROUND(vq, q_multiply, words[i], seed, round);
    }
}

/* A block's least E is at least high * 2^-38, and a float's bits, read as a number, are at most
 * 0.09 under its log2. The last term covers float32 rounding, here and where the ceiling is used.
 */
LK_INLINE vf ceiling_of(vq highs) {
    vf half_high = __builtin_convertvector((vi)((vu)highs >> 1), vf);
    return v_fma(__builtin_convertvector((vi)half_high, vf), v_splat((float)(-LK_LN2 * 0x1p-23)),
                 v_splat((float)((37 + 127) * LK_LN2 + 1e-3)));
}

static void block_ceilings(const lk_noise *noise, int32_t blocks, float *ceilings) {
    enum { TOGETHER = 3 };
    static const int streams[TOGETHER] = {LK_BLOCK_HIGH, LK_BLOCK_HIGH, LK_BLOCK_HIGH};
    vq counters[TOGETHER], words[TOGETHER][4];
    UNROLL for (int i = 0; i < TOGETHER; i++) counters[i] =
        lane_numbers() + (uint64_t)(WIDE_LANES * i);
    ROLLED for (int32_t block = 0; block < blocks; block += TOGETHER * 2 * LANES) {
        philox(noise, TOGETHER, counters, streams, words);
        UNROLL for (int i = 0; i < TOGETHER; i++) {
            vq front = (words[i][0] & LOW_HALVES) | words[i][1] << 32;
            vq back = (words[i][2] & LOW_HALVES) | words[i][3] << 32;
            v_store(ceilings + block + 2 * i * LANES, ceiling_of(q_zip(front, back, 0)));
            v_store(ceilings + block + (2 * i + 1) * LANES, ceiling_of(q_zip(front, back, 1)));
            counters[i] += (uint64_t)(TOGETHER * WIDE_LANES);
        }
    }
}

static int32_t bound_blocks(const lk_row *row, const lk_curve *shared, float floor) {
    const lk_curve curve = *shared;
    const lk_scratch scratch = row->scratch;
    vf top = v_splat(-INFINITY);
    for (int32_t block = 0, blocks = row->blocks; block < blocks; block += LANES) {
        vf most = v_load(scratch.maxima + block);
        vf ceiling = v_load(scratch.ceilings + block);
        vf bound = v_fma(gap(&curve, curve.linear > 0, most), v_splat((float)LK_LN2), ceiling);
        bound = v_select(most >= floor, bound, v_splat(-INFINITY));
        v_store(scratch.bounds + block, bound);
        top = v_max(top, bound);
    }
    vf lead = v_splat((float)lk_greater(v_greatest(top), -FLT_MAX));
    for (int32_t block = 0; block < row->blocks; block += LANES) {
        uint32_t bits = v_at_least(v_load(scratch.bounds + block), lead);
        if (bits) return block + __builtin_ctz(bits);
    }
    return -1;
}

LK_INLINE vq pick_word(const vq words[4], vq index) {
    vq odd = -(index & 1), back = -(index >> 1 & 1);
    vq front_word = (words[0] & ~odd) | (words[1] & odd);
    vq back_word = (words[2] & ~odd) | (words[3] & odd);
    return ((front_word & ~back) | (back_word & back)) & LOW_HALVES;
}

/* For integers under 2^52. */
LK_INLINE vd to_double(vq integer) { return (vd)(integer | (vq)d_splat(0x1p52)) - 0x1p52; }

static double bound_scores(const lk_noise *noise, const double *y, const int32_t *ids, size_t count,
                           double best, double temperature, double *bounds) {
    static const int streams[] = {LK_BLOCK_HIGH, LK_BLOCK_LOW, LK_TOKEN_EXCESS};
    vd most = d_splat(-INFINITY), place = to_double(lane_numbers());
    for (size_t i = 0; i < count; i += WIDE_LANES, place += WIDE_LANES) {
        vq id = q_load_ids(ids + i), counters[] = {id >> 8, id >> 8, id >> 2}, words[3][4];
        philox(noise, 3, counters, streams, words);
        vq high = pick_word(words[0], id >> 6), low = pick_word(words[1], id >> 6);
        vq is_not_first = -((((low ^ id) & 63) + 63) >> 6);
        vd u = to_double(pick_word(words[2], id) & is_not_first) * 0x1p-32;
        /* -log1p(-u) is at least u + u^2 / 2, and a double's bits are at most its log2. */
        vd least = to_double(high) * 0x1p-38 + u * (1 + u / 2);
        vd ceiling = (1023 - to_double((vq)least >> 32) * 0x1p-20) * LK_LN2 + 1e-6;
        vd bound = (d_load(y + i) - best) / temperature + ceiling;
        d_store(bounds + i, bound);
        most = d_select((vq)(bound > most) & (vq)(place < (double)count), bound, most);
    }
    double greatest = most[0];
    for (int lane = 1; lane < WIDE_LANES; lane++) greatest = lk_greater(most[lane], greatest);
    return greatest;
}
