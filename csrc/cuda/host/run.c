/* The launches that answer a request. */
#include <inttypes.h>

#include "sampler/sampler.h"
#include "task.h"

/* With fewer blocks of tokens each, thread blocks spend longer synchronising than reading. */
#define MIN_SHARE 64
/* Without clusters, a second launch pays only from this many blocks a row. */
#define MIN_SPLIT 512

static int32_t forced_cluster_size;
static bool forced_split;

static void set_shape(int32_t cluster_size, bool split) {
    forced_cluster_size = cluster_size;
    forced_split = split;
}

static bool is_random(const lk_call *call) {
    for (int64_t i = 0; i < call->settings_count; i++)
        if (call->settings[i].temperature > 0) return true;
    return lk_has_column(call, LK_COLUMN_temperature);
}

/* A graph replays its arguments as they were captured. */
static lk_status check_replay(lk_task *task) {
    lk_call *call = task->call;
    const lk_request *request = task->request;
    bool varies = lk_has_column(call, LK_COLUMN_draw) ||
                  (task->context->seeded && lk_has_column(call, LK_COLUMN_step));
    bool repeats = request->operation == LK_OP_SAMPLE && !varies && is_random(call);
    if (!(repeats || call->samplers) || !lk_cuda_is_capturing(task->queue)) return LK_OK;
    if (call->samplers)
        return lk_refuse(call, -1,
                         "a Sampler cannot be captured in a CUDA graph, since its history grows: "
                         "capture a BatchSampler");
    return lk_refuse(call, -1,
                     "a captured draw would repeat its noise at every replay: pass a seed, and "
                     "step as a device array that changes between replays");
}

/* What the CPU can do, and these kernels cannot. */
static lk_status check_support(lk_task *task) {
    lk_call *call = task->call;
    const lk_request *request = task->request;
    const lk_results *results = &request->results;
    lk_operation operation = request->operation;
    if (operation == LK_OP_SAMPLE_LISTED || operation == LK_OP_COUNT_SURVIVORS ||
        (operation == LK_OP_REPORT && request->reports) ||
        (operation == LK_OP_SAMPLE && call->samplers) || (results->top_ids && !results->top_values))
        return lk_refuse(call, -1, "this kernel takes logits in CPU memory");
    if (call->rows.count > INT32_MAX / LK_MAX_CLUSTER_SIZE)
        return lk_refuse(call, -1, "a batch on a GPU has at most %d rows, got %" PRId64,
                         INT32_MAX / LK_MAX_CLUSTER_SIZE, call->rows.count);
    return check_replay(task);
}

static void *for_each_row(lk_task *task, const lk_job *job, size_t size) {
    return lk_device_memory(task, (size_t)job->count * size);
}

typedef struct shape {
    int32_t cluster_size;
    bool split;
} shape;

/* All clusters should run at once. Those of over two cannot fill the GPU, since each has to lie
 * within one GPC. */
static bool pays(int32_t cluster_size, const lk_job *job, int32_t sm_count, bool split) {
    int32_t blocks = job->width / LK_BLOCK,
            room = cluster_size > 2 && !split ? sm_count * 3 / 4 : sm_count;
    return cluster_size * job->count <= room && blocks >= cluster_size * MIN_SHARE &&
           (!split || blocks >= MIN_SPLIT);
}

static shape shape_of(lk_task *task, const lk_job *job) {
    lk_cuda_limits limits = {.max_cluster_size = 1};
    if (!task->status) lk_check_cuda(task, lk_cuda_limits_of(task->queue.device, &limits));
    int32_t clustered = limits.max_cluster_size, cluster_size = 1;
    bool split = forced_split || clustered < 2;
    int32_t largest = split || clustered > LK_MAX_CLUSTER_SIZE ? LK_MAX_CLUSTER_SIZE : clustered;
    while (2 * cluster_size <= largest &&
           (forced_cluster_size ? cluster_size < forced_cluster_size
                                : pays(2 * cluster_size, job, limits.sm_count, split)))
        cluster_size *= 2;
    return (shape){cluster_size, split && cluster_size > 1};
}

static void decide(lk_task *task, lk_job *job) {
    shape chosen = shape_of(task, job);
    job->cluster_size = chosen.cluster_size;
    if (!job->round) lk_place_scratch(task, job, chosen.split);
    job->phase = chosen.split ? LK_PHASE_SCAN : LK_PHASE_BOTH;
    lk_launch(task, LK_DECIDE, job, job->count * job->cluster_size);
    if (!chosen.split) return;
    job->cluster_size = 1;
    job->phase = LK_PHASE_DECIDE;
    lk_launch(task, LK_DECIDE, job, job->count);
}

static void read_alone(lk_job *job, lk_source source) {
    job->source = source;
    job->source.weight = 1;
    job->source_count = 1;
}

/* The best logit of each row of one source alone, and for LK_OP_LOG_SOFTMAX its sum. */
static const lk_summary *summarise(lk_task *task, lk_job job, lk_operation operation,
                                   lk_source source) {
    job.unadjusted = true;
    job.reports_raw = false;
    read_alone(&job, source);
    job.operation = operation;
    job.wide = source.dtype == LK_FLOAT64;
    job.plausibility_tops = NULL;
    job.tokens = job.ranks = job.top_ids = NULL;
    job.numbers = job.logsumexps = job.entropies = NULL;
    job.summaries = for_each_row(task, &job, sizeof(lk_summary));
    decide(task, &job);
    return job.summaries;
}

static void write_rows(lk_task *task, lk_job job) {
    bool at_once = lk_cuda_adjusts_at_once(&job);
    if (!at_once) {
        job.summaries = for_each_row(task, &job, sizeof(lk_summary));
        decide(task, &job);
    }
    /* Enough thread blocks to even out the SMs' work, each with whole rounds of a row. */
    int64_t most = lk_covering(job.width, LK_THREADS * 8), wanted = lk_covering(2048, job.count);
    job.cluster_size = (int32_t)(wanted < most ? wanted : most);
    if (at_once) job.flags = for_each_row(task, &job, (size_t)job.cluster_size);
    lk_launch(task, LK_WRITE_ROWS, &job, job.count * job.cluster_size);
    if (at_once) lk_launch(task, LK_REFUSE_ROWS, &job, job.count);
}

static void merge_probs(lk_task *task, lk_job job, const lk_source *sources) {
    job.operation = LK_OP_LOG_SOFTMAX;
    for (int32_t i = 0, count = job.source_count; i < count; i++) {
        read_alone(&job, sources[i]);
        job.shift = log(sources[i].weight);
        job.accumulates = i > 0;
        write_rows(task, job);
    }
}

/* Slots without their samplers may get any settings before a graph is replayed. */
static bool may_have(const lk_call *call, bool (*has)(const lk_plan *)) {
    for (int64_t row = 0; call->samplers && row < call->rows.count; row++)
        if (has(call->samplers[row]->plan)) return true;
    return !call->samplers;
}

static bool has_mu(const lk_plan *plan) { return plan->has_mu; }

static bool reports_raw(const lk_plan *plan) {
    return plan->config.logprobs >= 0 && !plan->config.final_logprobs;
}

static void verify(lk_task *task, lk_job *job) {
    int64_t sequences = job->count / (job->draft_length + 1);
    if (task->request->drafts->logits) {
        lk_job drafts = *job;
        drafts.count = sequences * job->draft_length;
        drafts.slots.count = 0;
        drafts.vocab_size = 0;
        drafts.exact_total = true;
        job->proposed = summarise(task, drafts, LK_OP_LOG_SOFTMAX, job->proposal);
    }
    int32_t last_round = may_have(task->call, has_mu) ? job->draft_length : 0;
    for (; job->round <= last_round; job->round++) decide(task, job);
    lk_launch(task, LK_SETTLE_DRAFTS, job, lk_covering(sequences, LK_THREADS));
}

static void extend_beams(lk_task *task, lk_job *job) {
    job->unadjusted = true;
    job->out_dtype = LK_FLOAT64;
    if (job->k > job->width) job->k = job->width;
    /* Only the first k are sure to be the best of all, unless each beam lists its whole row. */
    job->extensions = task->request->extensions;
    job->extension_count = job->k * (job->k == job->width ? job->count : 1);
    job->top_ids = for_each_row(task, job, 16 * (size_t)job->k);
    job->top_values = job->top_ids ? job->top_ids + job->count * job->k : NULL;
    decide(task, job);
    lk_launch(task, LK_MERGE_BEAMS, job, lk_covering(job->count * job->k, LK_THREADS));
}

static void answer(lk_task *task, lk_source *sources) {
    lk_job job;
    lk_describe_job(task, &job, sources);
    job.reports_raw =
        job.operation == LK_OP_SAMPLE && job.numbers && may_have(task->call, reports_raw);
    if (job.k > LK_LIST) {
        int64_t size = (job.k < job.width ? job.k : job.width) * (int64_t)sizeof(lk_ranked);
        job.long_lists = (lk_region){for_each_row(task, &job, (size_t)size), size};
    }
    if (job.plausibility > 0)
        job.plausibility_tops = summarise(task, job, LK_OP_ADJUST, job.plausibility_source);
    switch (job.operation) {
    case LK_OP_ADJUST:
    case LK_OP_FILTER:
    case LK_OP_LOG_SOFTMAX: write_rows(task, job); break;
    case LK_OP_MERGE_PROBS: merge_probs(task, job, sources); break;
    case LK_OP_VERIFY: verify(task, &job); break;
    case LK_OP_BEAM: extend_beams(task, &job); break;
    default: decide(task, &job);
    }
}

static lk_status run(lk_call *call, const lk_request *request) {
    lk_task task = lk_task_of(call, request);
    lk_source sources[LK_MAX_BUFFERS];
    task.status = check_support(&task);
    bool only_checking = lk_writes_rows(request->operation) && !request->output->layout.data;
    if (!task.status && call->rows.count && !only_checking) answer(&task, sources);
    return lk_finish_task(&task);
}

static lk_status attend(lk_call *call, const lk_attention *attention) {
    lk_task task = lk_task_of(call, NULL);
    lk_check_cuda(&task, lk_cuda_attend(task.queue, attention));
    return task.status;
}

static lk_status differentiate(lk_call *call, const lk_gradient *gradient) {
    lk_task task = lk_task_of(call, NULL);
    lk_check_cuda(&task, lk_cuda_differentiate(task.queue, gradient));
    return task.status;
}

static lk_status multiply_listed(lk_call *call, const lk_listed *listed) {
    lk_task task = lk_task_of(call, NULL);
    lk_check_cuda(&task, lk_cuda_multiply_listed(task.queue, listed));
    return task.status;
}

__attribute__((visibility("default"))) const lk_backend *lk_cuda_backend(void) {
    static lk_backend backend = {
        0,      run,           lk_size_slots,   lk_write_slot, lk_read_slot, lk_edit_slots,
        attend, differentiate, multiply_listed, set_shape};
    backend.device_type = lk_cuda_device_type;
    return &backend;
}
