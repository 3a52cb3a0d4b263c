/* What a row needs goes to shared memory while that lasts, and else to the device's. */
#include "sampler/sampler.h"
#include "task.h"

/* More would leave the L1 cache too small for the loads that are under way. */
#define SHORT_ROOM 3584

typedef struct needs {
    bool marks;
    int64_t sparse; /* the most tokens that a row's biases and penalties move */
} needs;

static needs needs_of(const lk_task *task, const lk_job *job) {
    const lk_call *call = task->call;
    const lk_rows *rows = &call->rows;
    if (job->unadjusted && job->operation != LK_OP_BEAM) return (needs){false, 0};
    needs found = {rows->mask.kind || rows->bias_count || job->operation == LK_OP_BEAM,
                   rows->bias_starts ? 0 : rows->bias_count};
    for (int64_t row = 0; rows->bias_starts && row < rows->count; row++)
        if (rows->bias_starts[row + 1] - rows->bias_starts[row] > found.sparse)
            found.sparse = rows->bias_starts[row + 1] - rows->bias_starts[row];
    int64_t most = 0;
    if (job->slots.count && !call->samplers) {
        found.marks = true;
        most = job->slots.capacity + LK_SLOT_BIASES;
    }
    for (int64_t row = 0; call->samplers && row < rows->count; row++) {
        const lk_plan *plan = call->samplers[row]->plan;
        int64_t own = (int64_t)plan->biases.count +
                      (plan->has_penalties || plan->has_dry ? job->slots.capacity : 0);
        found.marks |= lk_needs_marks(call->samplers[row]);
        most = own > most ? own : most;
    }
    int64_t end = rows->vocab_size ? rows->vocab_size : job->full_width;
    found.sparse = found.sparse + most < end ? found.sparse + most : end;
    return found;
}

static lk_region on_device(lk_task *task, int64_t count, int64_t size) {
    size = lk_covering(size, 16) * 16;
    return (lk_region){lk_device_memory(task, (size_t)(count * size)), size};
}

static lk_region in_shared(lk_job *job, int64_t size) {
    job->shared_size += (int32_t)size;
    return (lk_region){NULL, job->shared_size - size};
}

void lk_place_scratch(lk_task *task, lk_job *job, bool split) {
    lk_cuda_limits limits = {0};
    if (!task->status) lk_check_cuda(task, lk_cuda_limits_of(task->queue.device, &limits));
    const needs wanted = needs_of(task, job);
    job->shared_size = job->short_room = 0;
    job->has_marks = wanted.marks;
    job->wave = limits.sm_count;

    int64_t size = job->entries * (LK_ENTRY_SIZE + (job->reports_raw ? LK_RAW_ENTRY_SIZE : 0));
    job->tables = !split && size <= limits.max_shared_size ? in_shared(job, size)
                                                           : on_device(task, job->count, size);
    if (!wanted.marks) return;

    /* The kernel that writes rows takes over the marks of their leaders. */
    const int64_t room = lk_writes_rows(job->operation) ? 0 : limits.max_shared_size;
    size = job->entries * LK_MARKS_SIZE;
    job->marks = job->shared_size + size <= room
                     ? in_shared(job, size)
                     : on_device(task, job->count * job->cluster_size, size);

    int64_t tokens = room > job->shared_size ? (room - job->shared_size) / LK_SPARSE_SIZE : 0;
    if (tokens > SHORT_ROOM) tokens = SHORT_ROOM;
    job->short_room = (int32_t)(tokens < wanted.sparse ? tokens : wanted.sparse);
    job->short_sparse = in_shared(job, job->short_room * LK_SPARSE_SIZE);
    if (wanted.sparse == job->short_room) return;
    const lk_slots *slots = &job->slots;
    size = wanted.sparse * LK_SPARSE_SIZE;
    job->long_sparse = job->count <= slots->count && size <= slots->stride - slots->size
                           ? (lk_region){(char *)slots->memory + slots->size, slots->stride}
                           : on_device(task, job->count, size);
}
