/* Kernels round to nearest, keep subnormals and trap nothing, whatever the caller has set. */
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

typedef uint32_t lk_float_mode;
#define LK_FLOAT_CONTROLS 0xffc0u
#define LK_STANDARD_MODE 0x1f80u
static inline lk_float_mode lk_get_float_mode(void) { return _mm_getcsr(); }
static inline void lk_set_float_mode(lk_float_mode mode) { _mm_setcsr(mode); }

#elif defined(__aarch64__)

typedef uint64_t lk_float_mode;
#define LK_FLOAT_CONTROLS UINT64_MAX
#define LK_STANDARD_MODE 0u
static inline lk_float_mode lk_get_float_mode(void) {
    lk_float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void lk_set_float_mode(lk_float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else
#error "logitkit supports x86-64 and AArch64"
#endif

static inline lk_float_mode lk_enter_float_mode(void) {
    lk_float_mode mode = lk_get_float_mode();
    if ((mode & LK_FLOAT_CONTROLS) != LK_STANDARD_MODE) lk_set_float_mode(LK_STANDARD_MODE);
    return mode;
}

static inline void lk_leave_float_mode(lk_float_mode mode) {
    if ((mode & LK_FLOAT_CONTROLS) != LK_STANDARD_MODE) lk_set_float_mode(mode);
}
