/* Sixteen bytes of a row, for the kernels that stream through a large batch. */
#pragma once

#include "contract/gradient.h"
#include "load.cuh"

/* A thread has this many loads under way. */
constexpr int PACKED_AT_ONCE = 4;

template <lk_dtype DTYPE> struct Packed {
    static constexpr int ITEMS = DTYPE == LK_FLOAT32 ? 4 : 8;
    uint4 bits;

    __device__ __forceinline__ void widen(float x[ITEMS]) const {
        const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            const uint32_t word = words[i * 4 / ITEMS];
            x[i] = DTYPE == LK_FLOAT32 ? __int_as_float((int)word)
                   : DTYPE == LK_FLOAT16
                       ? widen_half(i & 1 ? word >> 16 : word & 0xffff)
                       : __int_as_float((int)(i & 1 ? word & ~0xffffu : word << 16));
        }
    }

    DEVICE Packed of(const float x[ITEMS]) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if constexpr (DTYPE == LK_FLOAT32)
                words[i] = (uint32_t)__float_as_int(x[i]);
            else if constexpr (DTYPE == LK_FLOAT16)
                words[i] = narrow_half(x[2 * i]) | (uint32_t)narrow_half(x[2 * i + 1]) << 16;
            else
                words[i] = narrow_brain_pair(x[2 * i], x[2 * i + 1]);
        }
        return {{words[0], words[1], words[2], words[3]}};
    }
};

template <class Real> DEVICE Real item_at(const char *item, lk_dtype dtype) {
    if (sizeof(Real) == 8 && dtype == LK_FLOAT64) return (Real) * (const double *)item;
    if (dtype == LK_FLOAT32) return *(const float *)item;
    const uint32_t bits = *(const uint16_t *)item;
    return dtype == LK_FLOAT16 ? widen_half(bits) : __int_as_float((int)(bits << 16));
}

DEVICE void put_item(char *item, lk_dtype dtype, float x) {
    if (dtype == LK_FLOAT32)
        *(float *)item = x;
    else
        *(uint16_t *)item =
            dtype == LK_FLOAT16 ? narrow_half(x) : (uint16_t)narrow_brain_pair(x, 0);
}

/* Eight columns of a row with any type and stride, between their load and their use. Those from
 * `end` on, and all of an array that has no data, are 0. */
struct Eight {
    uint4 low = {}, high = {};
    lk_dtype dtype = LK_FLOAT32;

    DEVICE bool is_packed(const lk_strided &all, const char *first, int count) {
        return (count >= 8) & (all.strides[2] == lk_item_size(all.dtype)) &
               !((uintptr_t)first & 15);
    }

    __device__ __forceinline__ Eight(const lk_strided &all, int64_t start, int column, int end) {
        if (!all.data) return;
        const char *first = all.data + start + column * all.strides[2];
        if (is_packed(all, first, end - column)) {
            dtype = all.dtype, low = *(const uint4 *)first;
            if (dtype == LK_FLOAT32) high = *(const uint4 *)(first + 16);
            return;
        }
        float x[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
            x[i] = column + i < end ? item_at<float>(first + i * all.strides[2], all.dtype) : 0;
        low = Packed<LK_FLOAT32>::of(x).bits, high = Packed<LK_FLOAT32>::of(x + 4).bits;
    }

    __device__ __forceinline__ void widen(float x[8]) const {
        if (dtype == LK_FLOAT32)
            Packed<LK_FLOAT32>{low}.widen(x), Packed<LK_FLOAT32>{high}.widen(x + 4);
        else if (dtype == LK_FLOAT16)
            Packed<LK_FLOAT16>{low}.widen(x);
        else
            Packed<LK_BFLOAT16>{low}.widen(x);
    }

    DEVICE void store(const lk_strided &all, int64_t start, int column, int end, const float x[8]) {
        char *first = all.data + start + column * all.strides[2];
        uint4 *to = (uint4 *)first;
        if (!is_packed(all, first, end - column)) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (column + i < end) put_item(first + i * all.strides[2], all.dtype, x[i]);
        } else if (all.dtype == LK_FLOAT32) {
            to[0] = Packed<LK_FLOAT32>::of(x).bits, to[1] = Packed<LK_FLOAT32>::of(x + 4).bits;
        } else {
            *to = all.dtype == LK_FLOAT16 ? Packed<LK_FLOAT16>::of(x).bits
                                          : Packed<LK_BFLOAT16>::of(x).bits;
        }
    }
};
