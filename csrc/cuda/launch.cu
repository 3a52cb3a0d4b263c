#include "launch.h"

#include <mutex>

#include "kernels/attention.cuh"
#include "kernels/decide.cuh"
#include "kernels/edit.cuh"
#include "kernels/gradient.cuh"
#include "kernels/listed.cuh"
#include "kernels/statistics.cuh"

const int32_t lk_cuda_device_type = LK_DEVICE_TYPE;

constexpr int MAX_DEVICES = 256;

/* Float64 takes float32's kernel. */
#define FOR_DTYPE(kernel, dtype)                                                                   \
    ((dtype) == LK_FLOAT16    ? kernel<LK_FLOAT16>                                                 \
     : (dtype) == LK_BFLOAT16 ? kernel<LK_BFLOAT16>                                                \
                              : kernel<LK_FLOAT32>)

const char *lk_cuda_limits_of(int32_t device, lk_cuda_limits *limits) {
    static lk_cuda_limits known[MAX_DEVICES];
    static std::mutex lock;
    if (device < 0 || device >= MAX_DEVICES) return "there is no such device";
    std::lock_guard<std::mutex> guard(lock);
    if (!known[device].sm_count) {
        platform::DeviceGuard scope(device);
        lk_cuda_limits each[3] = {};
        const char *failure = scope.failure;
        if (!failure) failure = platform::prepare(decide<false>, device, LK_THREADS, &each[0]);
        if (!failure) failure = platform::prepare(decide<true>, device, LK_THREADS, &each[1]);
        if (!failure) failure = platform::prepare(decide_planned, device, LK_THREADS, &each[2]);
        if (failure) return failure;
        for (const lk_cuda_limits &other : each)
            each->max_shared_size = min(each->max_shared_size, other.max_shared_size);
        known[device] = each[0];
    }
    *limits = known[device];
    return nullptr;
}

const char *lk_cuda_launch(lk_queue queue, lk_cuda_kernel kernel, const lk_job *given,
                           int64_t blocks) {
    lk_cuda_limits limits;
    if (const char *failure = lk_cuda_limits_of(queue.device, &limits)) return failure;
    platform::DeviceGuard scope(queue.device);
    if (scope.failure) return scope.failure;
    platform::LaunchConfig shape = {blocks, LK_THREADS};
    if (kernel == LK_SETTLE_DRAFTS || kernel == LK_MERGE_BEAMS || kernel == LK_EDIT_SLOTS)
        return platform::launch(kernel == LK_MERGE_BEAMS  ? merge_beams
                                : kernel == LK_EDIT_SLOTS ? edit_slots
                                                          : settle_drafts,
                                shape, queue.stream, *given);
    shape.early = limits.max_cluster_size > 1;
    if (kernel == LK_REFUSE_ROWS) return platform::launch(refuse_rows, shape, queue.stream, *given);
    const Row first = plan_call(*given);
    Planned call = {};
    const bool alike = describe_call(*given, first, call);
    if (kernel == LK_DECIDE && alike && suits_streaming(*given, first, call))
        return platform::launch(FOR_DTYPE(stream_statistics, call.dtype), shape, queue.stream, call,
                                *given);
    if (kernel == LK_DECIDE) {
        shape.cluster_size = given->phase == LK_PHASE_BOTH ? given->cluster_size : 1;
        shape.shared = (size_t)given->shared_size;
        /* A large batch should not read the rows that it ignores. */
        bool may_skip = given->operation == LK_OP_NLL && given->cluster_size == 1;
        if (alike && first.bare && first.plan.fast_path && !given->tables.data && !may_skip)
            return platform::launch(decide_planned, shape, queue.stream, call, first, *given);
        return platform::launch(given->operation == LK_OP_SUMMARISE ? decide<true> : decide<false>,
                                shape, queue.stream, first, *given);
    }
    if (!alike || !can_map(*given, first))
        return platform::launch(write_rows, shape, queue.stream, first, *given);
    call.plan.cut_scale = (float)(!given->flags ? 2 / call.plan.temperature
                                  : first.cap   ? 1 / first.cap
                                                : 0);
    return platform::launch(map_rows, shape, queue.stream, call, *given);
}

bool lk_cuda_adjusts_at_once(const lk_job *given) {
    if (given->operation != LK_OP_ADJUST) return false;
    const Row first = plan_call(*given);
    Planned call;
    return describe_call(*given, first, call) && can_map(*given, first);
}

void lk_cuda_plan_slot(lk_slot *own) { plan_slot(*own); }

const char *lk_cuda_attend(lk_queue queue, const lk_attention *given) {
    platform::DeviceGuard scope(queue.device);
    if (scope.failure) return scope.failure;
    return platform::launch(attention_kernel(*given),
                            {(int64_t)given->rows * given->heads, ATTENTION_THREADS}, queue.stream,
                            *given);
}

const char *lk_cuda_differentiate(lk_queue queue, const lk_gradient *given) {
    platform::DeviceGuard scope(queue.device);
    if (scope.failure) return scope.failure;
    const int64_t blocks = given->count * stretches_of(*given);
    if (blocks > INT32_MAX) return "the batch is too large for one launch";
    return platform::launch(FOR_DTYPE(differentiate, given->logits.dtype), {blocks, LK_THREADS},
                            queue.stream, *given);
}

const char *lk_cuda_multiply_listed(lk_queue queue, const lk_listed *given) {
    platform::DeviceGuard scope(queue.device);
    if (scope.failure) return scope.failure;
    const lk_dtype dtype = given->matrix.dtype;
    return platform::launch(given->starts ? FOR_DTYPE(sum_listed, dtype)
                                          : FOR_DTYPE(multiply_listed, dtype),
                            {given->count, LISTED_THREADS}, queue.stream, *given);
}

bool lk_cuda_is_capturing(lk_queue queue) {
    platform::DeviceGuard scope(queue.device);
    return platform::is_capturing(queue.stream);
}

template <int COUNT> struct Words {
    uint32_t items[COUNT];
};

template <int COUNT>
__global__ void put_words(uint32_t *to, int count, const __grid_constant__ Words<COUNT> words) {
    for (int i = thread(); i < count; i += (int)blockDim.x) to[i] = words.items[i];
}

template <int COUNT>
static const char *upload(char *to, const char *from, size_t size, void *stream) {
    const char *failure = nullptr;
    Words<COUNT> words = {};
    for (size_t done = 0; done < size && !failure; done += sizeof words) {
        size_t part = size - done < sizeof words ? size - done : sizeof words;
        memcpy(&words, from + done, part);
        failure = platform::launch(put_words<COUNT>, {1, COUNT < LK_THREADS ? COUNT : LK_THREADS},
                                   stream, (uint32_t *)(to + done), (int)(part / 4), words);
    }
    return failure;
}

const char *lk_cuda_upload(lk_queue queue, void *to, const void *from, size_t size) {
    platform::DeviceGuard scope(queue.device);
    auto send = size <= 256 ? upload<64> : size <= 4000 ? upload<1000> : upload<8000>;
    return scope.failure ? scope.failure : send((char *)to, (const char *)from, size, queue.stream);
}

const char *lk_cuda_download(int32_t device, void *to, const void *from, size_t size) {
    platform::DeviceGuard scope(device);
    return scope.failure ? scope.failure : platform::download(to, from, size);
}
