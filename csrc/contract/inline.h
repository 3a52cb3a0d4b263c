/* The headers in this folder compile as C and as CUDA. */
#pragma once

#ifdef __CUDACC__
#define LK_INLINE __host__ __device__ static __forceinline__
#else
#define LK_INLINE static inline __attribute__((always_inline))
#endif
