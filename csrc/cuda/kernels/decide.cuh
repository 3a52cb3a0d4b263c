/* The main kernel. A cluster of thread blocks reads a row once, into a table in the shared memory
 * of block 0, the leader, which answers from that. Without clusters, these are two launches. */
#pragma once

#include "beam.cuh"
#include "fast_paths.cuh"
#include "map.cuh"
#include "sample.cuh"
#include "shard.cuh"

/* What an answer gives, if not a token. */
enum { REFUSAL = -3 };

/* False for NaN or +inf. */
DEVICE bool finish_table() {
    if (row.sparse.count) join_sparse();
    if (row.mass_temperature && (row.cap > 0 || row.sparse.count)) scan_again();
    if (!find_best()) return false;
    if (row.sums_temperature) finish_sums();
    return true;
}

/* Of the fast paths, only one needs the bounds on the noise. */
DEVICE bool lacks_ceilings() { return row.uses_noise && row.plan.fast_path == BY_LIST; }

NOINLINE int answer_exactly() {
    if (lacks_ceilings()) draw_ceilings(row.noise, row.begin, row.blocks, row.extras);
    __syncthreads();
    if (!finish_table() || row.best == -INFINITY) return REFUSAL;
    const Candidates whole = whole_row(row.settings.temperature);
    switch (row.plan.operation) {
    case LK_OP_SAMPLE:
    case LK_OP_VERIFY:
    case LK_OP_ARGMAX: {
        const int token = job.operation == LK_OP_ARGMAX ? first_token().id : sample();
        return token < 0 ? REFUSAL : token;
    }
    case LK_OP_TOP_K: write_top(WHOLE_ROW, {0, 1, 0}); break;
    case LK_OP_TOP_LOGPROBS: write_top(WHOLE_ROW, scale_of(whole)); break;
    case LK_OP_LOGSUMEXP:
    case LK_OP_ENTROPY:
    case LK_OP_NLL: reduce(); break;
    case LK_OP_REPORT: write_report(whole, {y_at(row.target), row.target, 0}); break;
    case LK_OP_BEAM: return extend_beam() ? (int)WRITTEN : REFUSAL;
    default: summarise_row();
    }
    return WRITTEN;
}

NOINLINE void mark_refused() {
    write_no_report();
    if (thread()) return;
    if (job.tokens) job.tokens[row.index] = -1;
    if (job.summaries) job.summaries[row.index] = {NAN, 1, WHOLE_ROW};
}

NOINLINE void report_raw_slowly(int token) {
    reopen_raw(token);
    int found = UNSETTLED;
    if (row.cap > 0 && row.plan.fast_path)
        found = answer_as<MAX_ROUNDS, CAPPED, false>(y_at(token));
    if (found == UNSETTLED && answer_exactly() == REFUSAL) write_no_report();
}

/* Without a softcap, the raw row is a bare one. */
NOINLINE void report_raw(int token) {
    if (row.cap == 0 && suits_fast_paths(row) && row.k <= MAX_FAST_K) {
        const RowInputs inputs = {row.view, raw_table_of(row.table), nullptr, row.index, {}, token};
        const float x = read_token(inputs.view, token);
        __syncthreads();
        if (answer_bare<false>(plan_of_raw_report(), job, inputs, x) == WRITTEN) return;
    }
    indirectly(report_raw_slowly)(token);
}

template <bool TRIES_FAST_PATH> DEVICE void finish_row() {
    if (row.status == SKIPPED && !thread() && job.operation == LK_OP_NLL)
        fill_numbers(job, row.index, 0);
    if (row.status == REFUSED) mark_refused();
    if (row.status != VALID) return;
    int found = UNSETTLED;
    if constexpr (TRIES_FAST_PATH)
        if (row.plan.fast_path) found = answer_quickly();
    if (found == UNSETTLED) found = indirectly(answer_exactly)();
    if (found == REFUSAL) mark_refused();
    if (found < 0) return;
    put_token(found);
    if constexpr (TRIES_FAST_PATH) /* The others have no slots. */
        if (job.operation == LK_OP_SAMPLE && job.numbers && !reports_final())
            reports_raw() ? report_raw(found) : write_no_report();
}

/* A cluster's size is a power of two. */
DEVICE int block_rank_in(int cluster_size) { return (int)blockIdx.x & (cluster_size - 1); }
DEVICE int64_t row_of(int cluster_size) { return blockIdx.x >> (__ffs(cluster_size) - 1); }

/* Shards have a kernel of their own, since their code makes the rest spill more registers. */
template <bool OF_SHARD>
__global__ void __launch_bounds__(LK_THREADS, 1)
    decide(const __grid_constant__ Row first, const __grid_constant__ lk_job given) {
    const bool clustered = given.cluster_size > 1 && given.phase == LK_PHASE_BOTH;
    const int block_rank = block_rank_in(given.cluster_size);
    const int idle = clustered && given.cluster_size >= MIN_CLUSTER_WITH_IDLE_LEADER;
    const int64_t index = row_of(given.cluster_size);
    if (clustered) cluster_arrive_relaxed();
    open_row<true>(first, given, index, block_rank, idle);
    const bool is_valid = row.status == VALID, scans = given.phase != LK_PHASE_DECIDE;
    const bool answers = !block_rank && given.phase != LK_PHASE_SCAN;
    if (is_valid && answers) { /* None of this needs the table, and the logits arrive meanwhile. */
        if (scans && !idle) prefetch_share(given, index, 0, 0, 3);
        if (row.uses_noise && !lacks_ceilings())
            draw_ceilings(row.noise, row.begin, row.blocks, row.extras);
        if (row.marked && moves_tokens()) list_sparse();
    }
    if (clustered) cluster_wait(); /* the leader's memory exists once it has started */
    if (is_valid && scans && block_rank >= idle)
        scan(share_of(row.view, block_rank, given.cluster_size, idle),
             clustered && !given.tables.data ? (Entry *)in_leader(dynamic_shared()) : row.table);
    if (clustered && block_rank) cluster_arrive();
    if (!answers) return;
    if (!clustered && scans && index + given.wave < given.count)
        prefetch_share(given, index + given.wave, 0, 0, 3);
    if (clustered) cluster_arrive_relaxed(), cluster_wait();
    __syncthreads();
    if constexpr (OF_SHARD)
        write_shard_summary(is_valid ? finish_table() : row.status == SKIPPED);
    else
        finish_row<true>();
}

NOINLINE void start_over(const Row &first, const lk_job &given, int64_t index) {
    __syncthreads();
    open_row<false>(first, given, index, 0, 0);
    finish_row<false>();
}

DEVICE int64_t read_column(const lk_column &column, int64_t index, int64_t otherwise) {
    if (!column.bits) return otherwise;
    return as_integer(column, bits_in(column, (const char *)column.data, index));
}

/* False if a value from the device is bad, or the row is to be skipped. */
DEVICE bool read_inputs(const Planned &call, const lk_job &given, RowInputs &inputs,
                        float &target_x) {
    if (call.counts_rows) inputs.noise.sequence = (uint32_t)inputs.index;
    if (call.target.bits) {
        const int64_t target = read_column(call.target, inputs.index, 0);
        if (target < call.begin || target >= call.end || target == given.ignore_index) return false;
        inputs.target = (int)target;
        target_x = read_token(inputs.view, inputs.target);
        return true;
    }
    const int64_t seed = read_column(call.seed, inputs.index, 0);
    const int64_t step = read_column(call.step, inputs.index, call.noise.step);
    if (call.seed.bits) inputs.noise.seed = (uint64_t)seed;
    inputs.noise.step = (uint32_t)step;
    return is_seed(call.seed, seed) && step == (uint32_t)step;
}

static __shared__ uint64_t arrivals;

/* The same for rows that the host has planned, which starts to read at once. */
__global__ void __launch_bounds__(LK_THREADS, 1)
    decide_planned(const __grid_constant__ Planned call, const __grid_constant__ Row first,
                   const __grid_constant__ lk_job given) {
    const int block_rank = block_rank_in(call.cluster_size),
              blocks = blocks_of(call.begin, call.end);
    const int64_t index = row_of(call.cluster_size);
    const bool clustered = call.cluster_size > 1;
    if (clustered && !block_rank && !thread()) start_counter(&arrivals);
    if (clustered) cluster_arrive_relaxed();
    Entry *table = (Entry *)dynamic_shared();
    const RowView view = view_from(call.data + index * call.row_stride, call.token_stride,
                                   call.dtype, call.begin, call.end);
    const int idle = call.cluster_size >= MIN_CLUSTER_WITH_IDLE_LEADER;
    ScanWork work = share_of(view, block_rank, call.cluster_size, idle);
    work.table = table, work.scale = call.plan.mass_scale;
    work.counter = clustered ? leaders_address(&arrivals) : 0;
    RowInputs inputs = {view, table, (float *)(table + call.entries), index, call.noise, -1};
    float target_x = 0;
    bool valid = true;
    await_stream();
    if (!block_rank) {
        if (!idle) prefetch_run(work, 0);
        valid = read_inputs(call, given, inputs, target_x);
        if (call.plan.fast_path == BY_GUMBEL)
            draw_ceilings(inputs.noise, call.begin, blocks, inputs.extras);
    }
    if (block_rank >= idle)
        scan_bare(work);
    else
        cluster_wait();
    if (block_rank) return;
    if (clustered && !thread()) expect_bytes(&arrivals, blocks * sizeof(Entry));
    if (clustered)
        await_bytes(&arrivals);
    else
        __syncthreads();
    const int found = valid ? answer_bare<true>(call.plan, given, inputs, target_x) : UNSETTLED;
    if (found >= 0 && !thread()) ((int64_t *)call.plan.results)[index] = found;
    if (found == UNSETTLED) start_over(first, given, index);
}
