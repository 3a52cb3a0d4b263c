/* Stands in for csrc/cuda/platform/platform.cuh, so that the CUDA kernels run on a CPU.
 *
 * Each CUDA thread is a fiber that runs until it meets the others. Fibers take turns in an order
 * that flips from launch to launch, so a missing barrier shows; one that is never met aborts. */
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <functional>
#include <mutex>
#include <numeric>
#include <utility>
#include <vector>

#define LK_DEVICE_TYPE 1 /* DLPack's CPU */
#define DEVICE static inline
#define NOINLINE static __attribute__((noinline))
#define __device__
#define __host__
#define __global__ static
#define __shared__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(n) alignas(n)

using std::max;
using std::min;
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
static struct {
    unsigned x;
} threadIdx, blockIdx, blockDim;

namespace fibers {

constexpr int MAX_FIBERS = 1024, STACK = 1 << 16;

struct Barrier {
    unsigned present, round;
    uint32_t values[2][MAX_FIBERS];
};

static jmp_buf places[MAX_FIBERS], scheduler;
static bool finished[MAX_FIBERS], moved;
static int running, direction = 1;
static Barrier whole_block, warps[MAX_FIBERS / 32];
static struct {
    const Barrier *barrier;
    unsigned round;
} waits[MAX_FIBERS];
static std::function<void()> body;

static inline void pause() {
    if (!_setjmp(places[threadIdx.x])) _longjmp(scheduler, 1);
}

/* Returns what each of `count` threads brought. */
static inline const uint32_t *arrive_and_wait(Barrier &barrier, unsigned count, unsigned slot,
                                              uint32_t value) {
    unsigned round = barrier.round;
    barrier.values[round & 1][slot] = value;
    if (++barrier.present == count) barrier.present = 0, barrier.round++;
    waits[threadIdx.x] = {&barrier, round};
    pause();
    return barrier.values[round & 1];
}

static void live() {
    for (;;) {
        pause();
        body();
        finished[threadIdx.x] = true;
        running--;
    }
}

static __attribute__((noinline)) void resume(unsigned fiber) {
    threadIdx.x = fiber;
    if (!_setjmp(scheduler)) _longjmp(places[fiber], 1);
}

static __attribute__((noinline)) void spawn(unsigned fiber) {
    ucontext_t context;
    getcontext(&context);
    /* Staggered, or all stacks would share a few cache sets. */
    context.uc_stack = {malloc(STACK + 64 * fiber), 0, STACK + 64 * fiber};
    makecontext(&context, live, 0);
    threadIdx.x = fiber;
    if (!_setjmp(scheduler)) setcontext(&context);
}

/* A warp runs as far as it can before the next one starts. */
static void run_block(int threads) {
    static int spawned;
    while (spawned < threads) spawn(spawned++);
    for (int i = 0; i < threads; i++) finished[i] = false, waits[i] = {};
    for (running = threads; running;) {
        moved = false;
        for (int start = 0; start < threads; start += 32) {
            for (bool busy = true; std::exchange(busy, false);) {
                for (int i = start; i < start + 32; i++) {
                    int fiber = direction > 0 ? i : threads - 1 - i;
                    auto wait = waits[fiber];
                    if (finished[fiber] || (wait.barrier && wait.barrier->round == wait.round))
                        continue;
                    resume(fiber);
                    moved = busy = true;
                }
            }
        }
        if (!moved) fputs("some threads never reach a barrier\n", stderr), abort();
    }
}

static inline const uint32_t *in_warp(uint32_t value) {
    return arrive_and_wait(warps[threadIdx.x / 32], 32, threadIdx.x % 32, value);
}

template <class T> static inline T shuffle(T value, unsigned from) {
    uint32_t words[sizeof value / 4];
    memcpy(words, &value, sizeof value);
    for (uint32_t &word : words) word = in_warp(word)[from];
    memcpy(&value, words, sizeof value);
    return value;
}

static std::vector<char> dynamic;

} // namespace fibers

DEVICE void __syncthreads() {
    fibers::arrive_and_wait(fibers::whole_block, blockDim.x, threadIdx.x, 0);
}
DEVICE void __syncwarp() { fibers::in_warp(0); }

DEVICE int __syncthreads_count(bool vote) {
    const uint32_t *votes =
        fibers::arrive_and_wait(fibers::whole_block, blockDim.x, threadIdx.x, vote);
    return (int)std::count(votes, votes + blockDim.x, 1u);
}

template <class T> DEVICE T __shfl_sync(unsigned, T value, int lane) {
    return fibers::shuffle(value, lane);
}
template <class T> DEVICE T __shfl_xor_sync(unsigned, T value, int distance) {
    return fibers::shuffle(value, (threadIdx.x % 32) ^ distance);
}
template <class T> DEVICE T __shfl_up_sync(unsigned, T value, unsigned distance) {
    unsigned lane = threadIdx.x % 32;
    return fibers::shuffle(value, lane >= distance ? lane - distance : lane);
}

DEVICE uint32_t __ballot_sync(unsigned, bool vote) {
    const uint32_t *votes = fibers::in_warp(vote);
    uint32_t bits = 0;
    for (int i = 0; i < 32; i++) bits |= votes[i] << i;
    return bits;
}

DEVICE int __reduce_min_sync(unsigned, int value) {
    const int *values = (const int *)fibers::in_warp(value);
    return *std::min_element(values, values + 32);
}
DEVICE int __reduce_add_sync(unsigned, int value) {
    const int *values = (const int *)fibers::in_warp(value);
    return std::accumulate(values, values + 32, 0);
}
DEVICE int __reduce_max_sync(unsigned, int value) {
    const int *values = (const int *)fibers::in_warp(value);
    return *std::max_element(values, values + 32);
}

template <class T, class U> DEVICE T atomicExch(T *at, U value) {
    return std::exchange(*at, value);
}
template <class T, class U> DEVICE T atomicAdd(T *at, U value) {
    return atomicExch(at, *at + value);
}
DEVICE uint32_t fetch_add(uint32_t *at, uint32_t value) { return atomicAdd(at, value); }
DEVICE uint32_t fetch_or(uint32_t *at, uint32_t value) { return atomicExch(at, *at | value); }
DEVICE uint32_t fetch_and(uint32_t *at, uint32_t value) { return atomicExch(at, *at & value); }
DEVICE uint32_t fetch_max(uint32_t *at, uint32_t value) { return atomicExch(at, max(*at, value)); }
DEVICE int atomicMax(int *at, int value) { return atomicExch(at, max(*at, value)); }

DEVICE int __popc(uint32_t bits) { return __builtin_popcount(bits); }
DEVICE int __ffs(int bits) { return __builtin_ffs(bits); }
DEVICE int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
DEVICE int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }

DEVICE long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
DEVICE double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
DEVICE int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
DEVICE float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

DEVICE float __double2float_ru(double value) {
    float nearest = (float)value;
    return nearest < value ? nextafterf(nearest, INFINITY) : nearest;
}

DEVICE float max_or_nan(float a, float b) { return isnan(a) || isnan(b) ? NAN : max(a, b); }
DEVICE float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
DEVICE float fast_reciprocal(float x) { return 1 / x; }
DEVICE float fast_log(float x) { return logf(x); }

DEVICE float widen_half(uint32_t bits) {
    uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                : ldexpf(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
    return bits >> 15 ? -size : size;
}

DEVICE uint16_t narrow_half(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }

/* Shared memory is this library's own data. */
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

/* A GPU faults on these. */
template <class T> DEVICE T read_input(const void *address) {
    if ((uintptr_t)address % sizeof(T)) fputs("a misaligned load\n", stderr), abort();
    if (address >= __bss_start && address < _end)
        fputs("a load of shared memory as input\n", stderr), abort();
    T value;
    memcpy(&value, address, sizeof value);
    return value;
}

template <class T> DEVICE void stream_input(const void *address, T &to) {
    to = read_input<T>(address);
}
DEVICE uint32_t narrow_brain_pair(float low, float high) {
    auto narrow = [](float x) -> uint32_t {
        uint32_t bits;
        memcpy(&bits, &x, sizeof bits);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return narrow(low) | narrow(high) << 16;
}
template <class Function> DEVICE Function *indirectly(Function *function) { return function; }
DEVICE void reconverge() { __syncwarp(); }
DEVICE void pin(uint64_t &) {}
DEVICE void prefetch(const void *) {}
DEVICE char *dynamic_shared() { return fibers::dynamic.data(); }
/* A cluster's blocks run one after another on the same memory, the leader last. */
DEVICE void cluster_arrive_relaxed() {}
DEVICE void cluster_arrive() {}
DEVICE void cluster_wait() {}
DEVICE char *in_leader(char *shared) { return shared; }
DEVICE void await_stream() {}

static uint32_t bytes_due;
DEVICE uint32_t leaders_address(const void *) { return 1; }
DEVICE void start_counter(uint64_t *) {}
DEVICE void expect_bytes(uint64_t *, uint32_t count) { bytes_due += count; }
DEVICE void send_to_leader(uint32_t, int index, float first, float second) {
    ((float2 *)dynamic_shared())[index] = {first, second};
    bytes_due -= 8;
}
DEVICE void await_bytes(uint64_t *) {
    __syncthreads();
    if (bytes_due) fputs("the leader would wait for ever\n", stderr), abort();
}

namespace platform {

struct DeviceGuard {
    const char *failure = nullptr;
    explicit DeviceGuard(int) {}
};

/* With so little shared memory, the tests' wider rows need the device's. */
template <class Kernel, class Limits> const char *prepare(Kernel, int, int, Limits *limits) {
    *limits = {4, 16, 44'000};
    return nullptr;
}

struct LaunchConfig {
    int64_t blocks;
    int threads;
    int cluster_size = 1;
    size_t shared = 0;
    bool early = false;
};

template <class... Arguments>
const char *launch(void (*kernel)(Arguments...), LaunchConfig shape, void *,
                   const Arguments &...arguments) {
    static std::mutex lock;
    std::lock_guard<std::mutex> guard(lock);
    if (shape.blocks < 1) return "invalid configuration argument";
    if (const char *failure = getenv("LOGITKIT_EMULATE_FAILURE")) return failure;
    fibers::body = [&] { kernel(arguments...); };
    fibers::direction = -fibers::direction;
    blockDim.x = shape.threads;
    for (int64_t block = shape.blocks - 1; block >= 0; block--) {
        if (block % shape.cluster_size == shape.cluster_size - 1)
            fibers::dynamic.assign(shape.shared, 0x7e);
        blockIdx.x = (unsigned)block;
        fibers::run_block(shape.threads);
    }
    return nullptr;
}

inline bool is_capturing(void *) { return getenv("LOGITKIT_EMULATE_CAPTURE"); }

inline const char *download(void *to, const void *from, size_t size) {
    memcpy(to, from, size);
    return nullptr;
}

} // namespace platform
