/* The contract's scalar arithmetic. Build it without FMA contraction. */
#pragma once

#include <float.h>
#include <math.h>
#include <string.h>

#include "inline.h"
#include "logitkit.h"

#define LK_LOG2E 0x1.71547652b82fep+0

LK_INLINE float lk_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

LK_INLINE int64_t lk_item_size(lk_dtype dtype) {
    return dtype == LK_FLOAT32 ? 4 : dtype == LK_FLOAT64 ? 8 : 2;
}

LK_INLINE double lk_lowest_finite(lk_dtype dtype) {
    return dtype == LK_FLOAT32    ? -FLT_MAX
           : dtype == LK_FLOAT16  ? -65504.0
           : dtype == LK_BFLOAT16 ? -0x1.fep127
                                  : -DBL_MAX;
}

LK_INLINE double lk_widen(lk_dtype dtype, const void *item) {
    if (dtype == LK_FLOAT32) {
        float value;
        memcpy(&value, item, sizeof value);
        return value;
    }
    if (dtype == LK_FLOAT64) {
        double value;
        memcpy(&value, item, sizeof value);
        return value;
    }
    uint16_t bits;
    memcpy(&bits, item, sizeof bits);
    if (dtype == LK_BFLOAT16) return lk_float_from_bits((uint32_t)bits << 16);
    uint32_t shifted = (bits & 0x7fffu) << 13;
    float magnitude = (bits & 0x7c00) == 0x7c00 ? lk_float_from_bits(shifted | 0x7f800000u)
                                                : lk_float_from_bits(shifted) * 0x1p112f;
    return bits & 0x8000 ? -magnitude : magnitude;
}

/* To float32, without making a finite value infinite. */
LK_INLINE float lk_narrow(double value) {
    return fabs(value) > FLT_MAX && isfinite(value) ? (value > 0 ? FLT_MAX : -FLT_MAX)
                                                    : (float)value;
}

/* Floats as integers in the same order, with both zeros at 0. */
LK_INLINE int32_t lk_key_order(float key) {
    int32_t bits;
    memcpy(&bits, &key, sizeof bits);
    return bits < 0 ? -(bits & INT32_MAX) : bits;
}

LK_INLINE float lk_key_from_order(int32_t order) {
    return lk_float_from_bits(order < 0 ? (uint32_t)-order | 0x80000000u : (uint32_t)order);
}

LK_INLINE float lk_next_key(float key) {
    return key < INFINITY ? lk_key_from_order(lk_key_order(key) + 1) : key;
}

/* A cap of 0 is off. Infinities pass through, so that bans stay and +inf is still refused. */
LK_INLINE double lk_capped(double x, double cap) {
    return cap > 0 && isfinite(x) ? cap * tanh(x / cap) : x;
}

/* A ban wins over whatever the token held, NaN included. */
LK_INLINE double lk_biased(double y, double offset) {
    return offset == -INFINITY ? offset : y + offset;
}

typedef struct lk_penalties {
    double repetition, frequency, presence;
} lk_penalties;

/* For a token that was seen. The penalties act on (y - zero) / unit. */
LK_INLINE double lk_penalised(double y, lk_penalties by, int32_t counted, double zero,
                              double unit) {
    double offset = counted ? counted * by.frequency + by.presence : 0;
    y -= zero;
    return (y > 0 ? y / by.repetition : y * by.repetition) + zero - offset * unit;
}

LK_INLINE double lk_log_weight(double y, double best, double temperature) {
    return (y - best) / temperature;
}

LK_INLINE double lk_score(double y, double best, double temperature, double exponential) {
    return lk_log_weight(y, best, temperature) - log(exponential);
}

/* The least y whose weight is at least `weight`. exp rounds to 1 from -2^-54 up. */
LK_INLINE double lk_least_with_weight(double weight, double best, double temperature) {
    double log_weight = log(weight) - 0x1p-54;
    double y = best + fmax(temperature * log_weight, -DBL_MAX);
    return lk_log_weight(y, best, temperature) < log_weight ? nextafter(y, (double)INFINITY) : y;
}
