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

static __shared__ union {
    int whole[2][WARPS];
    double real[WARPS];
    uint64_t key[WARPS];
    lk_ranked ranked[WARPS];
} partial;

template <class T> DEVICE T exchange(T value, int distance) {
    uint32_t words[sizeof value / 4];
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (uint32_t &word : words) word = __shfl_xor_sync(ALL, word, distance);
    memcpy(&value, words, sizeof value);
    return value;
}

template <int LANES, class T, class Join> DEVICE T across(T value, Join join) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        value = join(value, exchange(value, distance));
    return value;
}

template <class T, class Join> DEVICE T across_block(T value, T *slots, Join join) {
    value = across<32>(value, join);
    if (!lane()) slots[warp()] = value;
    __syncthreads();
    value = slots[lane() % WARPS];
    __syncthreads();
    return across<WARPS>(value, join);
}

OUTLINED double block_sum(double value) {
    return across_block(value, partial.real, [](double a, double b) { return a + b; });
}

OUTLINED uint64_t block_least_key(uint64_t key) {
    return across_block(key, partial.key, [](uint64_t a, uint64_t b) { return a < b ? a : b; });
}

DEVICE int block_least(int value) {
    value = __reduce_min_sync(ALL, value);
    if (!lane()) partial.whole[0][warp()] = value;
    __syncthreads();
    value = partial.whole[0][lane() % WARPS];
    __syncthreads();
    return __reduce_min_sync(ALL, value);
}

/* The sum of this lane's value and those before it. */
template <class T> DEVICE T running_sum(T value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        T earlier = __shfl_up_sync(ALL, value, distance);
        if (lane() >= distance) value += earlier;
    }
    return value;
}

struct __align__(8) Leader {
    int value, place;
};

DEVICE Leader warp_leader(Leader own) {
    int most = __reduce_max_sync(ALL, own.value);
    return {most, __reduce_min_sync(ALL, own.value == most ? own.place : INT_MAX)};
}

/* The greatest value, and the first place that has it. */
DEVICE Leader block_leader(Leader own) {
    own = warp_leader(own);
    if (!lane()) partial.whole[0][warp()] = own.value, partial.whole[1][warp()] = own.place;
    __syncthreads();
    own = {partial.whole[0][lane() % WARPS], partial.whole[1][lane() % WARPS]};
    __syncthreads();
    return warp_leader(own);
}

struct Crossing {
    int index; /* -1 if no item counts */
    double before;
};

/* Among LK_LIST items, two a thread, the first whose running sum reaches `share` of the total plus
 * `offset`, or exceeds it if `strictly`; or else the last that is not 0. */
OUTLINED Crossing cross(double even, double odd, double share, double offset, bool strictly) {
    double through = running_sum(even + odd);
    if (lane() == 31) partial.real[warp()] = through;
    double before = __shfl_up_sync(ALL, through, 1), total = 0, start = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WARPS; i++) {
        if (i == warp()) start = total;
        total += partial.real[i];
    }
    __syncthreads();
    before = lane() ? start + before : start;
    double target = share * total + offset;
    auto place = [&](int index, double item, double sum) {
        bool reaches = strictly ? sum > target : sum >= target;
        return !(item > 0) ? INT_MAX : reaches ? index : 2 * LK_LIST - 1 - index;
    };
    int first = block_least(min(place(2 * thread(), even, before + even),
                                place(2 * thread() + 1, odd, before + even + odd)));
    if (first == INT_MAX) return {-1, 0};
    int index = first < LK_LIST ? first : 2 * LK_LIST - 1 - first;
    if (thread() == index / 2) partial.real[0] = index & 1 ? before + even : before;
    __syncthreads();
    before = partial.real[0];
    __syncthreads();
    return {index, before};
}
