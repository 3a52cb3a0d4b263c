/* The launches that answer a request. */
#include <inttypes.h>

#include "errand.h"
#include "sampler/sampler.h"

/* With fewer blocks each, members spend longer meeting than reading. */
#define LEAST_SHARE 64
/* Without clusters, a second launch pays only from this many blocks a row. */
#define LEAST_SPLIT 512

static int32_t forced_team;
static bool forced_split;

static void set_shape(int32_t team, bool split) {
    forced_team = team;
    forced_split = split;
}

static bool is_random(const lk_call *call) {
    for (int64_t i = 0; i < call->settings_count; i++)
        if (call->settings[i].temperature > 0) return true;
    return lk_has_column(call, LK_COLUMN_temperature);
}

/* A graph replays its arguments as they were captured. */
static lk_status check_replay(lk_errand *errand) {
    lk_call *call = errand->call;
    const lk_request *request = errand->request;
    bool varies = lk_has_column(call, LK_COLUMN_draw) ||
                  (errand->context->seeded && lk_has_column(call, LK_COLUMN_step));
    bool repeats = request->operation == LK_OP_SAMPLE && !varies && is_random(call);
    if (!(repeats || call->samplers) || !lk_cuda_is_capturing(errand->queue)) return LK_OK;
    if (call->samplers)
        return lk_refuse(call, -1,
                         "a Sampler cannot be captured in a CUDA graph, since its history grows: "
                         "capture logitkit.sample, with step on the device");
    return lk_refuse(call, -1,
                     "a captured draw would repeat its noise at every replay: pass a seed, and "
                     "step as a device array that changes between replays");
}

/* What the CPU can do, and these kernels cannot. */
static lk_status check_support(lk_errand *errand) {
    lk_call *call = errand->call;
    const lk_request *request = errand->request;
    const lk_results *results = &request->results;
    lk_operation operation = request->operation;
    if (operation == LK_OP_SAMPLE_LISTED || operation == LK_OP_COUNT_SURVIVORS ||
        (operation == LK_OP_REPORT && request->reports) ||
        (operation == LK_OP_SAMPLE && call->samplers) || (results->top_ids && !results->top_values))
        return lk_refuse(call, -1, "this kernel takes logits in CPU memory");
    if (call->rows.count > INT32_MAX / LK_LARGEST_TEAM)
        return lk_refuse(call, -1, "a batch on a GPU has at most %d rows, got %" PRId64,
                         INT32_MAX / LK_LARGEST_TEAM, call->rows.count);
    return check_replay(errand);
}

static void *for_each_row(lk_errand *errand, const lk_job *job, size_t size) {
    return lk_device_memory(errand, (size_t)job->count * size, -1);
}

static void launch(lk_errand *errand, lk_cuda_kernel kernel, const lk_job *job, int64_t blocks) {
    if (!errand->status) lk_note(errand, lk_cuda_launch(errand->queue, kernel, job, blocks));
}

static int64_t covering(int64_t count, int64_t size) { return (count + size - 1) / size; }

typedef struct shape {
    int32_t team;
    bool split;
} shape;

/* All teams should run at once. Those of over two cannot fill the GPU, since each has to lie within
 * one group of its processors. */
static bool pays(int32_t team, const lk_job *job, int32_t processors, bool split) {
    int32_t blocks = job->width / LK_BLOCK,
            room = team > 2 && !split ? processors * 3 / 4 : processors;
    return team * job->count <= room && blocks >= team * LEAST_SHARE &&
           (!split || blocks >= LEAST_SPLIT);
}

static shape shape_of(lk_errand *errand, const lk_job *job) {
    int32_t processors = 0, clustered = 1, team = 1;
    if (!errand->status)
        lk_note(errand, lk_cuda_abilities(errand->queue.device, &processors, &clustered));
    bool split = forced_split || clustered < 2;
    int32_t largest = split || clustered > LK_LARGEST_TEAM ? LK_LARGEST_TEAM : clustered;
    while (2 * team <= largest &&
           (forced_team ? team < forced_team : pays(2 * team, job, processors, split)))
        team *= 2;
    return (shape){team, split && team > 1};
}

static void decide(lk_errand *errand, lk_job *job) {
    shape chosen = shape_of(errand, job);
    int32_t team = chosen.team;
    bool split = chosen.split;
    job->table_stride = (int64_t)job->slots * LK_SLOT_SIZE;
    if (!job->tables && (split || job->table_stride > LK_SHARED_TABLE))
        job->tables = for_each_row(errand, job, (size_t)job->table_stride);
    job->team = team;
    job->phase = split ? LK_PHASE_SCAN : LK_PHASE_BOTH;
    launch(errand, LK_DECIDE, job, job->count * team);
    if (!split) return;
    job->team = 1;
    job->phase = LK_PHASE_DECIDE;
    launch(errand, LK_DECIDE, job, job->count);
}

static lk_job unadjusted(lk_job job) {
    job.unmasked = true;
    job.sparse = NULL;
    return job;
}

static void read_alone(lk_job *job, lk_source source) {
    job->source = source;
    job->source.weight = 1;
    job->source_count = 1;
}

/* The best logit of each row of one source alone, and for LK_OP_LOG_SOFTMAX its sum. */
static const lk_summary *summarise(lk_errand *errand, lk_job job, lk_operation operation,
                                   lk_source source) {
    job = unadjusted(job);
    read_alone(&job, source);
    job.operation = operation;
    job.wide = source.dtype == LK_FLOAT64;
    job.judged = NULL;
    job.tokens = job.ranks = job.top_ids = NULL;
    job.numbers = NULL;
    job.summaries = for_each_row(errand, &job, sizeof(lk_summary));
    decide(errand, &job);
    return job.summaries;
}

static void write_rows(lk_errand *errand, lk_job job) {
    shape chosen = shape_of(errand, &job);
    if (!chosen.split && lk_cuda_adjusts_at_once(&job)) {
        job.team = chosen.team;
        launch(errand, LK_ADJUST_ROWS, &job, job.count * job.team);
        return;
    }
    job.summaries = for_each_row(errand, &job, sizeof(lk_summary));
    decide(errand, &job);
    /* Enough thread blocks to even out the processors' work, each with whole rounds of a row. */
    int64_t most = covering(job.width, LK_THREADS * 8), wanted = covering(1024, job.count);
    job.team = (int32_t)(wanted < most ? wanted : most);
    launch(errand, LK_WRITE_ROWS, &job, job.count * job.team);
}

static void merge_probs(lk_errand *errand, lk_job job, const lk_source *sources) {
    job.operation = LK_OP_LOG_SOFTMAX;
    for (int32_t i = 0, count = job.source_count; i < count; i++) {
        read_alone(&job, sources[i]);
        job.shift = log(sources[i].weight);
        job.accumulates = i > 0;
        write_rows(errand, job);
    }
}

static void verify(lk_errand *errand, lk_job *job) {
    int64_t sequences = job->count / (job->draft_length + 1);
    if (errand->request->drafts->logits) {
        lk_job drafts = *job;
        drafts.count = sequences * job->draft_length;
        drafts.samplers = 0;
        drafts.vocab_size = 0;
        drafts.exact_total = true;
        job->proposed = summarise(errand, drafts, LK_OP_LOG_SOFTMAX, job->proposal);
    }
    decide(errand, job);
    launch(errand, LK_SETTLE_DRAFTS, job, covering(sequences, LK_THREADS));
}

static void extend_beams(lk_errand *errand, lk_job *job) {
    job->unmasked = true;
    job->out_dtype = LK_FLOAT64;
    if (job->k > job->width) job->k = job->width;
    /* Only the first k are sure to be the best of all, unless each beam lists its whole row. */
    job->extensions = errand->request->extensions;
    job->extension_count = job->k * (job->k == job->width ? job->count : 1);
    job->top_ids = for_each_row(errand, job, 16 * (size_t)job->k);
    job->top_values = job->top_ids ? job->top_ids + job->count * job->k : NULL;
    decide(errand, job);
    launch(errand, LK_MERGE_BEAMS, job, covering(job->count * job->k, LK_THREADS));
}

static void report_raw(lk_errand *errand, const lk_job *drawn) {
    bool wanted = false;
    for (int64_t i = 0; i < drawn->count; i++) {
        const lk_sampler_config *config = &errand->call->samplers[i]->plan->config;
        wanted |= config->logprobs >= 0 && !config->final_logprobs;
    }
    if (!wanted) return;
    lk_job job = unadjusted(*drawn);
    job.operation = LK_OP_REPORT;
    job.columns[LK_COLUMN_target] = (lk_column){job.tokens, 8, LK_SIGNED, 64, false};
    job.tokens = NULL;
    decide(errand, &job);
}

static void answer(lk_errand *errand, lk_source *sources) {
    lk_job job;
    lk_describe_job(errand, &job, sources);
    if (job.sparse_room) {
        job.sparse_stride = (int64_t)job.slots * LK_SPARSE_SLOT_SIZE +
                            covering(job.sparse_room, 2) * 2 * LK_SPARSE_TOKEN_SIZE;
        job.sparse = for_each_row(errand, &job, (size_t)job.sparse_stride);
    }
    if (job.k > LK_LIST) {
        job.list_stride = (job.k < job.width ? job.k : job.width) * (int64_t)sizeof(lk_ranked);
        job.long_lists = for_each_row(errand, &job, (size_t)job.list_stride);
    }
    if (job.plausibility > 0) job.judged = summarise(errand, job, LK_OP_ADJUST, job.judge);

    bool records = job.samplers && (job.operation == LK_OP_SAMPLE || job.operation == LK_OP_VERIFY);
    int64_t positions = job.draft_length + 1;
    for (int64_t i = 0; records && !errand->status && i < job.count / positions; i++)
        errand->context->mirrors[i]->pending += positions;
    switch (job.operation) {
    case LK_OP_ADJUST:
    case LK_OP_FILTER:
    case LK_OP_LOG_SOFTMAX: write_rows(errand, job); break;
    case LK_OP_MERGE_PROBS: merge_probs(errand, job, sources); break;
    case LK_OP_VERIFY: verify(errand, &job); break;
    case LK_OP_BEAM: extend_beams(errand, &job); break;
    default: decide(errand, &job);
    }
    if (job.operation == LK_OP_SAMPLE && job.numbers) report_raw(errand, &job);
}

static lk_status run(lk_call *call, const lk_request *request) {
    const lk_launch_context *context = call->launch;
    lk_errand errand = {call, request, context, {context->device, context->stream}, {0}, LK_OK};
    lk_source sources[LK_MAX_BUFFERS];
    errand.status = check_support(&errand);
    bool only_checking = lk_writes_rows(request->operation) && !request->output->layout.data;
    if (!errand.status && call->rows.count && !only_checking) answer(&errand, sources);
    free(errand.parcel.items);
    return errand.status;
}

__attribute__((visibility("default"))) const lk_backend *lk_cuda_backend(void) {
    static lk_backend backend = {0, run, lk_catch_up, set_shape};
    backend.device_type = lk_cuda_device_type;
    return &backend;
}
