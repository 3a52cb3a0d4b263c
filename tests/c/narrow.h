#pragma once

#include <string.h>

#include "contract/rules.h"

/* Stores x in any dtype, with the bits that do not fit cut off. */
static inline void put(void *place, lk_dtype dtype, double x) {
    float single = lk_narrow(x);
    uint32_t bits;
    memcpy(&bits, &single, 4);
    uint16_t half = (uint16_t)(bits >> 16);
    if (dtype == LK_FLOAT16)
        half = (uint16_t)((half & 0x8000) |
                          (isnan(x)            ? 0x7e00
                           : fabs(x) > 65504   ? 0x7c00
                           : fabs(x) < 0x1p-14 ? (uint32_t)(fabs(x) * 0x1p24)
                                               : ((bits & 0x7fffffff) >> 13) - (112 << 10)));
    size_t size = (size_t)lk_item_size(dtype);
    memcpy(place, size == 2 ? (void *)&half : size == 4 ? (void *)&single : (void *)&x, size);
}
