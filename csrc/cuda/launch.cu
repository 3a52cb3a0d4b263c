#include "launch.h"

#include <mutex>

#include "kernels/decide.cuh"

const int32_t lk_cuda_device_type = LK_DEVICE_TYPE;

constexpr int MAX_DEVICES = 256;

static const char *properties_of(int device, const platform::DeviceProperties **found) {
    static platform::DeviceProperties known[MAX_DEVICES];
    static std::mutex lock;
    if (device < 0 || device >= MAX_DEVICES) return "there is no such device";
    std::lock_guard<std::mutex> guard(lock);
    *found = &known[device];
    if (known[device].sm_count) return nullptr;
    platform::DeviceGuard scope(device);
    platform::DeviceProperties asked = {};
    const char *failure = scope.failure;
    if (!failure) failure = platform::prepare(map_rows, device, LK_THREADS, 0, &asked);
    if (!failure)
        failure = platform::prepare(decide_planned, device, LK_THREADS, LK_SHARED_TABLE, &asked);
    for (auto kernel : {decide<true>, decide<false>})
        if (!failure)
            failure = platform::prepare(kernel, device, LK_THREADS, LK_SHARED_TABLE, &asked);
    if (!failure) known[device] = asked;
    return failure;
}

const char *lk_cuda_properties(int32_t device, int32_t *sm_count, int32_t *max_cluster_size) {
    const platform::DeviceProperties *properties;
    if (const char *failure = properties_of(device, &properties)) return failure;
    *sm_count = properties->sm_count;
    *max_cluster_size = properties->max_cluster_size;
    return nullptr;
}

const char *lk_cuda_launch(lk_queue queue, lk_cuda_kernel kernel, const lk_job *given,
                           int64_t blocks) {
    const platform::DeviceProperties *properties;
    if (const char *failure = properties_of(queue.device, &properties)) return failure;
    platform::DeviceGuard scope(queue.device);
    if (scope.failure) return scope.failure;
    platform::LaunchConfig shape = {blocks, LK_THREADS};
    if (kernel == LK_SETTLE_DRAFTS || kernel == LK_MERGE_BEAMS)
        return platform::launch(kernel == LK_MERGE_BEAMS ? merge_beams : settle_drafts, shape,
                                queue.stream, *given);
    Row first = {};
    Planned call = {};
    const bool alike = plan_call(*given, first, call);
    shape.early = properties->max_cluster_size > 1;
    if (kernel == LK_DECIDE) {
        shape.cluster_size = given->phase == LK_PHASE_BOTH ? given->cluster_size : 1;
        shape.shared = given->tables ? 0 : (size_t)given->slots * LK_SLOT_SIZE;
        /* A large batch should not read the rows that it ignores. */
        bool may_skip = given->operation == LK_OP_NLL && given->cluster_size == 1;
        if (alike && call.plan.fast_path && !given->tables && !may_skip)
            return platform::launch(decide_planned, shape, queue.stream, call, *given);
        return platform::launch(given->operation == LK_OP_SUMMARISE ? decide<true> : decide<false>,
                                shape, queue.stream, *given);
    }
    if (kernel == LK_WRITE_ROWS &&
        (!alike || !can_map(*given, first) || given->operation == LK_OP_ADJUST))
        return platform::launch(write_rows, shape, queue.stream, *given);
    if (kernel == LK_ADJUST_ROWS) shape.cluster_size = given->cluster_size;
    call.plan.cut_scale = (float)(kernel == LK_WRITE_ROWS ? 2 / call.plan.temperature
                                  : first.cap             ? 1 / first.cap
                                                          : 0);
    return platform::launch(map_rows, shape, queue.stream, call, *given);
}

bool lk_cuda_adjusts_at_once(const lk_job *given) {
    Row first;
    Planned call;
    return given->operation == LK_OP_ADJUST && plan_call(*given, first, call) &&
           can_map(*given, first);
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

const char *lk_cuda_copy(lk_queue queue, void *to, const void *from, size_t size) {
    platform::DeviceGuard scope(queue.device);
    return scope.failure ? scope.failure : platform::copy_on_device(to, from, size, queue.stream);
}

const char *lk_cuda_download(int32_t device, void *to, const void *from, size_t size) {
    platform::DeviceGuard scope(device);
    return scope.failure ? scope.failure : platform::download(to, from, size);
}
