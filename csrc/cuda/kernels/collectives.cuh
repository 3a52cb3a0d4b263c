/* What the threads of a warp or a block work out together. All of them must make each call. */
#pragma once

#include <platform.cuh>

#include <limits.h>

#include <type_traits>

#include "cuda/job.h"

constexpr int WARPS = LK_THREADS / 32;
constexpr unsigned ALL = 0xffffffffu;

DEVICE int thread() { return (int)threadIdx.x; }
DEVICE int lane() { return thread() & 31; }
DEVICE int warp() { return thread() >> 5; }

#define FOR_SHARE(i, from, to)                                                                     \
    for (int i = (from) + thread(), end_ = (to); i < end_; i += LK_THREADS)

static __shared__ union {
    int whole[2][WARPS];
    double real[WARPS];
    uint64_t key[WARPS];
    lk_ranked ranked[WARPS];
} warp_results;

template <class T> DEVICE T shuffle_xor(T value, int distance) {
    uint32_t words[sizeof value / 4];
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (uint32_t &word : words) word = __shfl_xor_sync(ALL, word, distance);
    memcpy(&value, words, sizeof value);
    return value;
}

template <int LANES, class T, class Join> DEVICE T warp_reduce(T value, Join join) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        value = join(value, shuffle_xor(value, distance));
    return value;
}

template <class T, class Join> DEVICE T block_reduce(T value, T *results, Join join) {
    value = warp_reduce<32>(value, join);
    if (!lane()) results[warp()] = value;
    __syncthreads();
    value = results[lane() % WARPS];
    __syncthreads();
    return warp_reduce<WARPS>(value, join);
}

NOINLINE double block_sum(double value) {
    return block_reduce(value, warp_results.real, [](double a, double b) { return a + b; });
}

NOINLINE uint64_t block_min_key(uint64_t key) {
    return block_reduce(key, warp_results.key,
                        [](uint64_t a, uint64_t b) { return a < b ? a : b; });
}

DEVICE int block_min(int value) {
    value = __reduce_min_sync(ALL, value);
    if (!lane()) warp_results.whole[0][warp()] = value;
    __syncthreads();
    value = warp_results.whole[0][lane() % WARPS];
    __syncthreads();
    return __reduce_min_sync(ALL, value);
}

/* The sum of this lane's value and those before it. */
template <class T> DEVICE T inclusive_scan(T value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        T earlier = __shfl_up_sync(ALL, value, distance);
        if (lane() >= distance) value += earlier;
    }
    return value;
}

struct __align__(8) ArgMax {
    int value, place;
};

DEVICE ArgMax warp_argmax(ArgMax own) {
    int most = __reduce_max_sync(ALL, own.value);
    return {most, __reduce_min_sync(ALL, own.value == most ? own.place : INT_MAX)};
}

/* The greatest value, and the first place that has it. */
DEVICE ArgMax block_argmax(ArgMax own) {
    own = warp_argmax(own);
    if (!lane())
        warp_results.whole[0][warp()] = own.value, warp_results.whole[1][warp()] = own.place;
    __syncthreads();
    own = {warp_results.whole[0][lane() % WARPS], warp_results.whole[1][lane() % WARPS]};
    __syncthreads();
    return warp_argmax(own);
}

struct Crossing {
    int index; /* -1 if no item counts */
    double before;
};

/* Among LK_LIST items, two a thread, the first whose running sum reaches `share` of the total plus
 * `offset`, or exceeds it if `strictly`; or else the last that is not 0. */
NOINLINE Crossing cross(double even, double odd, double share, double offset, bool strictly) {
    double through = inclusive_scan(even + odd);
    if (lane() == 31) warp_results.real[warp()] = through;
    double before = __shfl_up_sync(ALL, through, 1), total = 0, start = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WARPS; i++) {
        if (i == warp()) start = total;
        total += warp_results.real[i];
    }
    __syncthreads();
    before = lane() ? start + before : start;
    double target = share * total + offset;
    auto place = [&](int index, double item, double sum) {
        bool reaches = strictly ? sum > target : sum >= target;
        return !(item > 0) ? INT_MAX : reaches ? index : 2 * LK_LIST - 1 - index;
    };
    int first = block_min(min(place(2 * thread(), even, before + even),
                              place(2 * thread() + 1, odd, before + even + odd)));
    if (first == INT_MAX) return {-1, 0};
    int index = first < LK_LIST ? first : 2 * LK_LIST - 1 - first;
    if (thread() == index / 2) warp_results.real[0] = index & 1 ? before + even : before;
    __syncthreads();
    before = warp_results.real[0];
    __syncthreads();
    return {index, before};
}
