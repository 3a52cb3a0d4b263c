/* The products of a head over a support, as lk_listed describes them. A thread block has a row of
 * the result. Rows of features are contiguous, and are whole aligned packets. */
#pragma once

#include "packed.cuh"

constexpr int LISTED_THREADS = 128;

template <lk_dtype DTYPE>
DEVICE void load_packet(const lk_strided &all, int64_t index, int packet, float *x) {
    Packed<DTYPE>{read_input<uint4>(all.data + index * all.strides[1] + 16 * packet)}.widen(x);
}

/* A warp has an id at a time. */
template <lk_dtype DTYPE>
__global__ void __launch_bounds__(LISTED_THREADS)
    multiply_listed(const __grid_constant__ lk_listed given) {
    constexpr int ITEMS = Packed<DTYPE>::ITEMS;
    const int packets = (int)given.features / ITEMS;
    for (int64_t place = blockIdx.x * given.k + warp(); place < (blockIdx.x + 1) * given.k;
         place += LISTED_THREADS / 32) {
        const int64_t id = given.ids[place];
        float sum = 0;
#pragma unroll 4
        for (int packet = lane(); packet < packets; packet += 32) {
            float x[ITEMS], y[ITEMS];
            load_packet<DTYPE>(given.matrix, id, packet, x);
            load_packet<DTYPE>(given.factors, blockIdx.x, packet, y);
#pragma unroll
            for (int i = 0; i < ITEMS; i++) sum = fmaf(x[i], y[i], sum);
        }
        sum = warp_reduce<32>(sum, [](float a, float b) { return a + b; });
        if (!lane()) put_item(given.out.data + place * given.out.strides[2], DTYPE, sum);
    }
}

/* A thread has a packet at a time, and adds its rows up in order, so that results repeat. */
template <lk_dtype DTYPE>
__global__ void __launch_bounds__(LISTED_THREADS)
    sum_listed(const __grid_constant__ lk_listed given) {
    constexpr int ITEMS = Packed<DTYPE>::ITEMS;
    const int64_t first = given.starts[blockIdx.x], end = given.starts[blockIdx.x + 1];
    uint4 *to = (uint4 *)(given.out.data + blockIdx.x * given.out.strides[1]);
    for (int packet = thread(); packet < (int)given.features / ITEMS; packet += LISTED_THREADS) {
        float sums[ITEMS] = {};
#pragma unroll 4
        for (int64_t at = first; at < end; at++) {
            const float factor =
                item_at<float>(given.factors.data + at * given.factors.strides[2], DTYPE);
            float x[ITEMS];
            load_packet<DTYPE>(given.matrix, given.ids[at], packet, x);
#pragma unroll
            for (int i = 0; i < ITEMS; i++) sums[i] = fmaf(x[i], factor, sums[i]);
        }
        to[packet] = Packed<DTYPE>::of(sums).bits;
    }
}
