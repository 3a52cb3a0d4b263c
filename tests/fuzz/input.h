/* A fuzzer's bytes as choices. Past the last byte they are random, so that a short input reaches
 * every kernel. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "../c/check.h"

static const uint8_t *unread, *input_end;
static uint64_t beyond;

static uint32_t scramble(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 33);
}

static void start_input(const uint8_t *data, size_t size) {
    unread = data;
    input_end = data + size;
    beyond = 0;
    for (int i = 0; i < 4 && unread < input_end; i++) beyond = beyond << 8 | *unread++;
}

static uint32_t next_byte(void) { return unread < input_end ? *unread++ : scramble(&beyond) >> 23; }

static int64_t below(int64_t limit) {
    int64_t value = 0;
    for (int64_t span = 1; span < limit; span <<= 8) value = value << 8 | next_byte();
    return value % limit;
}

static bool sometimes(void) { return next_byte() >= 192; }
static bool rarely(void) { return next_byte() >= 253; }

#define COUNT_OF(array) (int64_t)(sizeof(array) / sizeof *(array))
#define ONE_OF(type, ...) ((type[]){__VA_ARGS__})[below(COUNT_OF(((type[]){__VA_ARGS__})))]

static uint64_t any_bits(void) {
    uint64_t bits = 0;
    for (int i = 0; i < 8; i++) bits = bits << 8 | next_byte();
    return bits;
}

static double any_real(void) {
    if (!sometimes()) return (double)((next_byte() + 100) % 256) / 127;
    if (!sometimes())
        return ONE_OF(double, 0, -0.0, 1, 2, -1, -7.5, 30, 1e-3, 1e-30, 1e-300, 5e-324, DBL_MIN,
                      1e4, -1e4, 65504, -65504, 1e30, FLT_MAX, -FLT_MAX, 1e300, DBL_MAX, -DBL_MAX,
                      1 - 0x1p-53, INFINITY, -INFINITY, NAN);
    uint64_t bits = any_bits();
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Mostly in [least, most], so that few calls end at their checks. */
static double real_in(double least, double most) {
    double value = any_real();
    for (int tries = rarely() ? 0 : 8; tries && !(value >= least && value <= most); tries--)
        value = any_real();
    return value;
}

static double any_finite(void) { return real_in(-DBL_MAX, DBL_MAX); }
static double any_uniform(void) { return real_in(0, 1 - 0x1p-53); }

/* Mostly in [0, limit). */
static int64_t any_integer(int64_t limit) {
    if (!rarely()) return below(limit);
    return ONE_OF(int64_t, -1, limit, limit + 1, LK_MAX_VOCABULARY - 1, LK_MAX_VOCABULARY,
                  INT32_MAX, UINT32_MAX, INT64_MAX, INT64_MIN);
}

static void *arrays[1 << 16];
static size_t array_count;

/* Every array has its own allocation, so that the address sanitizer guards both its ends. */
static void *filled(int64_t size, int byte) {
    CHECK(array_count < COUNT_OF(arrays));
    return memset(arrays[array_count++] = malloc((size_t)size), byte, (size_t)size);
}

#define NEW(type, count) ((type *)filled((count) * (int64_t)sizeof(type), 0))

static void free_arrays(void) {
    while (array_count) free(arrays[--array_count]);
}
