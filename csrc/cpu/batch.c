#include "batch.h"

#include <stdatomic.h>

#include "common/errors.h"
#include "common/float_mode.h"
#include "report.h"
#include "threads.h"
#include "write.h"

/* Waking a thread takes about as long as scanning this many logits. */
#define LOGITS_PER_THREAD (1 << 18)
/* A row costs about this many logits before any is read. */
#define ROW_OVERHEAD 8192

typedef struct failure {
    int64_t row;
    lk_status status;
    int32_t token;
} failure;

typedef struct batch {
    const lk_call *call;
    const lk_request *request;
    lk_row_function *run_row;
    const lk_vector *vector;
    uintptr_t scratch;
    size_t scratch_per_thread;
    int64_t rows_per_chunk;
    _Atomic int64_t next_row;
    failure *failures; /* each thread's first */
} batch;

static int64_t row_cost(const lk_rows *rows) {
    return rows->width * rows->buffer_count + ROW_OVERHEAD;
}

static int useful_threads(const lk_rows *rows) {
    if (rows->count < 2) return 1;
    double wanted = lk_lesser((double)rows->count * (double)row_cost(rows) / LOGITS_PER_THREAD,
                              (double)rows->count);
    return wanted < 2 ? 1 : (int)lk_lesser(wanted, (double)lk_num_threads());
}

static size_t scratch_per_thread(const lk_rows *rows) {
    lk_scratch unused;
    return lk_scratch_carve(&unused, 0, rows);
}

size_t lk_cpu_scratch_size(const lk_rows *rows) {
    return scratch_per_thread(rows) * (size_t)useful_threads(rows) + 63;
}

static void mark_refused(const lk_row *row, const lk_request *request) {
    if (request->operation == LK_OP_BEAM)
        lk_pad_extensions(row, request, 0);
    else if (!lk_writes_rows(request->operation))
        lk_mark_results(request, row->index);
    else if (request->output->layout.data)
        lk_fill(row, lk_output_row_of(row, request->output), row->begin, NAN);
}

static void run_rows(batch *job, int thread, int64_t first, int64_t end) {
    lk_row row;
    row.vector = job->vector;
    row.rows = &job->call->rows;
    row.stage_limit = LK_STAGE_COUNT;
    row.adjusted = job->call->samplers && job->call->adjusted;
    lk_scratch_carve(&row.scratch, job->scratch + (size_t)thread * job->scratch_per_thread,
                     row.rows);
    for (row.index = first; row.index < end; row.index++) {
        row.settings = lk_settings_of(job->call, row.index);
        row.sampler = job->call->samplers ? job->call->samplers[row.index] : NULL;
        lk_status status = job->run_row(&row, job->request);
        if (status == LK_OK) continue;
        if (job->failures[thread].status == LK_OK)
            job->failures[thread] = (failure){row.index, status, lk_row_bad_token(&row, status)};
        mark_refused(&row, job->request);
    }
}

static void run_chunks(void *shared, int thread) {
    batch *job = shared;
    int64_t count = job->call->rows.count, size = job->rows_per_chunk;
    lk_float_mode mode = lk_enter_float_mode();
    for (int64_t first; (first = atomic_fetch_add(&job->next_row, size)) < count;)
        run_rows(job, thread, first, first + size < count ? first + size : count);
    lk_leave_float_mode(mode);
}

static lk_status report(lk_call *call, failure first) {
    if (first.status == LK_ROW_EMPTY)
        lk_refuse(call, first.row, "no token is left: all are -inf, masked or banned");
    else if (first.status == LK_ROW_CHANGED || first.token < 0)
        lk_refuse(call, first.row, "the logits are not finite, or changed during the call");
    else
        lk_refuse(call, first.row, "the logit of token %d is %s", first.token,
                  first.status == LK_ROW_NAN ? "NaN" : "+inf");
    return first.status;
}

lk_status lk_cpu_run(lk_call *call, const lk_request *request, lk_row_function *run_row) {
    const lk_rows *rows = &call->rows;
    failure failures[LK_MAX_THREADS];
    batch job = {.call = call,
                 .request = request,
                 .run_row = run_row,
                 .vector = lk_current_vector(),
                 .scratch = ((uintptr_t)call->scratch + 63) & ~(uintptr_t)63,
                 .scratch_per_thread = scratch_per_thread(rows),
                 .failures = failures};
    if (!call->scratch || call->scratch_size < job.scratch_per_thread + 63)
        return lk_refuse(call, -1, "scratch must have at least %zu bytes, got %zu",
                         job.scratch_per_thread + 63, call->scratch ? call->scratch_size : 0);
    int64_t group = lk_rows_per_sequence(request); /* one thread runs these rows, in order */
    int threads = rows->count > group ? useful_threads(rows) : 1;
    while ((size_t)threads * job.scratch_per_thread + 63 > call->scratch_size) threads--;
    for (int thread = 0; thread < threads; thread++) failures[thread].status = LK_OK;
    if (threads == 1) {
        run_rows(&job, 0, 0, rows->count);
    } else {
        job.rows_per_chunk = group * (1 + LOGITS_PER_THREAD / 4 / row_cost(rows) / group);
        lk_parallel(threads, run_chunks, &job);
    }
    if (request->operation == LK_OP_BEAM && rows->count)
        lk_sort_extensions(request->extensions, (size_t)(rows->count * request->results.k));
    const failure *first = NULL;
    for (int thread = 0; thread < threads; thread++)
        if (failures[thread].status != LK_OK && (!first || failures[thread].row < first->row))
            first = &failures[thread];
    return first ? report(call, *first) : LK_OK;
}
