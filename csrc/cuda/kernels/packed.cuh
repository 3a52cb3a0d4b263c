/* Sixteen bytes of a row, for the kernels that stream through a large batch. */
#pragma once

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
