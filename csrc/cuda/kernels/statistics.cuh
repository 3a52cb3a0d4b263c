/* The sums of a training batch's plain rows. They need no table, so several thread blocks fit on an
 * SM, and one reads while another finishes. */
#pragma once

#include "decide.cuh"
#include "packed.cuh"

/* Of w, and of w log2 w, where log2 w = (x - top) * scale. NaN and +inf make them NaN. */
struct RunningMass {
    float top = -FLT_MAX, total = 0, moment = 0;

    /* Weights are 0 from here down, and 0 times it is no NaN. */
    DEVICE float exponent_of(float depth, float scale) { return max_or_nan(depth * scale, -200); }

    __device__ __forceinline__ void raise_to(float other, float scale) {
        const float shift = exponent_of(top - other, scale), factor = fast_exp2(shift);
        top = other, moment = factor * fmaf(shift, total, moment), total *= factor;
    }

    template <int COUNT> __device__ __forceinline__ void add(const float x[COUNT], float scale) {
        float most = top, sum = 0, products = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) most = fmaxf(most, x[i]);
        if (most > top) raise_to(most, scale);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const float exponent = exponent_of(x[i] - top, scale), weight = fast_exp2(exponent);
            sum += weight, products = fmaf(weight, exponent, products);
        }
        total += sum, moment += products;
    }
};

/* Beyond this width, a thread's float32 sum would be too long for the stated accuracy. */
constexpr int MAX_STREAMED_WIDTH = 1 << 19;

inline bool suits_streaming(const lk_job &given, const Row &first, const Planned &call) {
    return given.logsumexps && given.cluster_size == 1 && given.phase == LK_PHASE_BOTH &&
           first.bare && first.mass_temperature && !call.begin && call.end <= MAX_STREAMED_WIDTH &&
           call.token_stride == lk_item_size(call.dtype) &&
           ((uintptr_t)call.data | (uintptr_t)call.row_stride) % 16 == 0;
}

template <lk_dtype DTYPE>
__global__ void __launch_bounds__(LK_THREADS, 2)
    stream_statistics(const __grid_constant__ Planned call, const __grid_constant__ lk_job given) {
    constexpr int ITEMS = Packed<DTYPE>::ITEMS;
    const int64_t index = blockIdx.x;
    const char *items = call.data + index * call.row_stride;
    const float scale = call.plan.mass_scale;
    await_stream();
    const bool has_target = given.operation == LK_OP_NLL;
    const int64_t target = read_column(call.target, index, 0);
    const bool is_ignored = has_target && target == given.ignore_index;
    if (is_ignored || target < 0 || target >= call.end) {
        if (!thread()) fill_numbers(given, index, is_ignored ? 0 : NAN);
        return;
    }
    RunningMass own;
    const int count = call.end / ITEMS;
    for (int first = thread(); first < count; first += PACKED_AT_ONCE * LK_THREADS) {
        Packed<DTYPE> packets[PACKED_AT_ONCE];
#pragma unroll
        for (int i = 0; i < PACKED_AT_ONCE; i++)
            stream_input(items + 16 * min(first + i * LK_THREADS, count - 1), packets[i].bits);
#pragma unroll
        for (int i = 0; i < PACKED_AT_ONCE; i++) {
            float x[ITEMS];
            packets[i].widen(x);
            if (first + i * LK_THREADS < count) own.add<ITEMS>(x, scale);
        }
    }
    if (const int id = count * ITEMS + thread(); id < call.end) {
        const float x = item_at<float>(items + id * call.token_stride, DTYPE);
        own.add<1>(&x, scale);
    }
    own.raise_to(lk_key_from_order(-block_min(-lk_key_order(own.top))), scale);
    const Mass mass = {block_sum(own.total), block_sum(own.moment) / LOG2E};
    if (thread()) return;
    if (!(mass.total > 0)) return fill_numbers(given, index, NAN);
    put_numbers(given, index, own.top, mass, call.plan.temperature,
                item_at<float>(items + target * call.token_stride, DTYPE));
}
