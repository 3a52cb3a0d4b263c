/* All that is particular to NVIDIA's instructions and runtime. The tests put an emulator in its
 * place, so that the same kernels also run where there is no GPU. */
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdint.h>

#define LK_DEVICE_TYPE 2 /* DLPack's CUDA */
#define DEVICE static __device__ __forceinline__
#define NOINLINE static __device__ __noinline__

DEVICE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

/* Within 2 ulp. */
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Within 1 ulp. */
DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Within 4e-7, or 3 ulp. */
DEVICE float fast_log(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x * 0.693147181f;
}

/* Keeps what is derived from a value inside its loop, where registers are too few to hoist it. */
DEVICE void pin(uint64_t &value) { asm volatile("" : "+l"(value)); }

/* ptxas shares one set of convergence barriers out among all functions that call each other
 * directly. Where deep ones ran out of them, CUDA 13.0's code left warps diverged, and the next
 * barrier trapped. Below a call through a pointer, each function saves its callers' instead. */
template <class Function> DEVICE Function *indirectly(Function *function) {
    asm volatile("" : "+l"(function));
    return function;
}

/* A __syncwarp that ptxas cannot remove, since it does not know that the mask is whole. */
DEVICE void reconverge() {
    uint32_t lower, upper;
    asm volatile("mov.u32 %0, %%lanemask_le; mov.u32 %1, %%lanemask_gt;"
                 : "=r"(lower), "=r"(upper));
    __syncwarp(lower | upper);
}

DEVICE float widen_half(uint32_t bits) { return __half2float(__ushort_as_half((uint16_t)bits)); }

DEVICE uint16_t narrow_half(float x) { return __half_as_ushort(__float2half_rn(x)); }

/* Two bfloat16, each to the nearest. */
DEVICE uint32_t narrow_brain_pair(float low, float high) {
    uint32_t both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

template <class T> DEVICE T read_input(const void *address) { return __ldg((const T *)address); }

/* For four tokens that will not be wanted again soon. */
DEVICE void stream_input(const void *address, uint4 &to) {
    asm("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
        : "l"(address));
}

DEVICE void stream_input(const void *address, uint2 &to) {
    asm("ld.global.nc.L2::256B.v2.u32 {%0, %1}, [%2];" : "=r"(to.x), "=r"(to.y) : "l"(address));
}

/* On a pointer that may be to either memory, the plain atomics become a loop with many branches. */
#define LK_ATOMIC(name, operation)                                                                 \
    DEVICE uint32_t name(uint32_t *word, uint32_t value) {                                         \
        if (__isShared(word))                                                                      \
            asm volatile("atom.shared." operation " %0, [%1], %0;"                                 \
                         : "+r"(value)                                                             \
                         : "r"((uint32_t)__cvta_generic_to_shared(word))                           \
                         : "memory");                                                              \
        else                                                                                       \
            asm volatile("atom.global." operation " %0, [%1], %0;"                                 \
                         : "+r"(value)                                                             \
                         : "l"(word)                                                               \
                         : "memory");                                                              \
        return value;                                                                              \
    }
LK_ATOMIC(fetch_or, "or.b32")
LK_ATOMIC(fetch_and, "and.b32")
LK_ATOMIC(fetch_add, "add.u32")
LK_ATOMIC(fetch_max, "max.u32")

DEVICE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

DEVICE char *dynamic_shared() {
    extern __shared__ __align__(16) char memory[];
    return memory;
}

/* GPUs before Hopper never launch a cluster, and have no use for the rest. */
#if __CUDA_ARCH__ >= 900
#define FROM_HOPPER(...) __VA_ARGS__
#else
#define FROM_HOPPER(...)
#endif

DEVICE void cluster_arrive_relaxed() {
    FROM_HOPPER(asm volatile("barrier.cluster.arrive.relaxed;" :: : "memory");)
}
DEVICE void cluster_arrive() { FROM_HOPPER(asm volatile("barrier.cluster.arrive;" :: : "memory");) }
DEVICE void cluster_wait() { FROM_HOPPER(asm volatile("barrier.cluster.wait;" :: : "memory");) }

DEVICE char *in_leader(char *shared) {
    FROM_HOPPER(shared = (char *)__cluster_map_shared_rank(shared, 0);)
    return shared;
}

/* A kernel is placed while the one before it ends, and waits here for that one's writes. */
DEVICE void await_stream() { FROM_HOPPER(asm volatile("griddepcontrol.wait;" :: : "memory");) }

/* An mbarrier counts the bytes that blocks send to their leader, which spares them a fence. */
DEVICE uint32_t leaders_address(const void *shared) {
    uint32_t address = (uint32_t)__cvta_generic_to_shared(shared);
    FROM_HOPPER(asm("mapa.shared::cluster.u32 %0, %0, 0;" : "+r"(address));)
    return address;
}

DEVICE void start_counter([[maybe_unused]] uint64_t *counter) {
    FROM_HOPPER(asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                             "fence.mbarrier_init.release.cluster;" ::"r"(
                                 (uint32_t)__cvta_generic_to_shared(counter)) : "memory");)
}

/* Bytes may arrive before this. */
DEVICE void expect_bytes([[maybe_unused]] uint64_t *counter, [[maybe_unused]] uint32_t count) {
    FROM_HOPPER(asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                                 (uint32_t)__cvta_generic_to_shared(counter)),
                             "r"(count) : "memory");)
}

/* To the index-th pair of floats in the leader's dynamic shared memory. */
DEVICE void send_to_leader([[maybe_unused]] uint32_t counter, [[maybe_unused]] int index,
                           [[maybe_unused]] float first, [[maybe_unused]] float second) {
    FROM_HOPPER(
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 "
                     "[%0], {%1, %2}, [%3];" ::"r"(leaders_address(dynamic_shared()) + 8 * index),
                     "f"(first), "f"(second), "r"(counter) : "memory");)
}

DEVICE void await_bytes([[maybe_unused]] uint64_t *counter) {
    FROM_HOPPER(asm volatile("{ .reg .pred done;\n"
                             "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0;\n"
                             "@!done bra again; }" ::"r"(
                                 (uint32_t)__cvta_generic_to_shared(counter)) : "memory");)
}

/* Functions that can fail return the cause, or NULL. */
namespace platform {

inline const char *cause(cudaError_t error) {
    if (error == cudaSuccess) return nullptr;
    cudaGetLastError();
    return cudaGetErrorString(error);
}

/* Makes a device current, until the end of the scope. */
class DeviceGuard {
    int before = -1;

  public:
    const char *failure;
    explicit DeviceGuard(int device) {
        int current;
        failure = cause(cudaGetDevice(&current));
        if (!failure && current != device && !(failure = cause(cudaSetDevice(device))))
            before = current;
    }
    ~DeviceGuard() {
        if (before >= 0) cudaSetDevice(before);
    }
};

/* Lets a kernel have all the shared memory that there is. */
template <class Kernel, class Limits>
const char *prepare(Kernel kernel, int device, int threads, Limits *limits) {
    cudaFuncAttributes compiled;
    int shared;
    const char *failure;
    if ((failure = cause(cudaFuncGetAttributes(&compiled, kernel))) ||
        (failure = cause(
             cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, device))) ||
        (failure = cause(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                              shared -= (int)compiled.sharedSizeBytes))) ||
        (failure = cause(
             cudaDeviceGetAttribute(&limits->sm_count, cudaDevAttrMultiProcessorCount, device))))
        return failure;
    limits->max_shared_size = shared;
    limits->max_cluster_size = 1;
    if (compiled.ptxVersion < 90) return nullptr;
    cudaLaunchConfig_t config = {dim3(16), dim3(threads), (size_t)shared, nullptr, nullptr, 0};
    failure =
        cause(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    return failure ? failure
                   : cause(cudaOccupancyMaxPotentialClusterSize(&limits->max_cluster_size, kernel,
                                                                &config));
}

struct LaunchConfig {
    int64_t blocks;
    int threads;
    int cluster_size = 1;
    size_t shared = 0;
    bool early = false; /* the kernel calls await_stream */
};

template <class... Arguments>
const char *launch(void (*kernel)(Arguments...), LaunchConfig shape, void *stream,
                   const Arguments &...arguments) {
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {dim3((unsigned)shape.blocks), dim3(shape.threads), shape.shared,
                                 (cudaStream_t)stream,         attributes,          0};
    if (shape.cluster_size > 1) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {(unsigned)shape.cluster_size, 1, 1};
    }
    if (shape.early) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    void *addresses[] = {(void *)&arguments...};
    return cause(cudaLaunchKernelExC(&config, (const void *)kernel, addresses));
}

inline bool is_capturing(void *stream) {
    cudaStreamCaptureStatus status;
    return cause(cudaStreamIsCapturing((cudaStream_t)stream, &status)) ||
           status != cudaStreamCaptureStatusNone;
}

/* Waits for every stream: the one that wrote it may be gone. */
inline const char *download(void *to, const void *from, size_t size) {
    const char *failure = cause(cudaDeviceSynchronize());
    return failure ? failure : cause(cudaMemcpy(to, from, size, cudaMemcpyDeviceToHost));
}

} // namespace platform
