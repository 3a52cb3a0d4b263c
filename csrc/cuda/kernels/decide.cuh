/* The main kernel. A cluster of thread blocks reads a row once, into a table in the shared memory
 * of block 0, the leader, which answers from that. Without clusters, these are two launches. */
#pragma once

#include "beam.cuh"
#include "fast_paths.cuh"
#include "map.cuh"
#include "shard.cuh"
#include "verify.cuh"

NOINLINE void mark_refused() {
    if (job.top_ids) pad_top(0, NAN);
    if (thread()) return;
    if (job.tokens) job.tokens[row.index] = -1;
    if (job.numbers) job.numbers[row.index] = NAN;
    if (job.ranks) job.ranks[row.index] = -1;
    if (job.summaries) job.summaries[row.index] = {NAN, 1, WHOLE_ROW};
}

DEVICE void put_token(int token) {
    if (thread()) return;
    job.tokens[row.index] = token;
    if (!row.sampler || job.operation != LK_OP_SAMPLE || token < 0) return;
    row.history[0] = (uint32_t)row.recorded + 1;
    row.history[1 + row.recorded] = (uint32_t)token;
}

NOINLINE void sample() {
    const bool reports = job.numbers && row.sampler->final_logprobs;
    const bool tests_ratio = job.by_ratio && row.target >= 0;
    Candidates candidates = cut(row.uses_noise && !reports && !tests_ratio);
    Token token = tests_ratio ? by_ratio(candidates) : draw(candidates);
    put_token(token.id);
    if (reports && token.id >= 0) write_report(candidates, token);
}

/* False for NaN or +inf. */
DEVICE bool adjust_and_find_best() {
    const bool adjusts = job.sparse && job.operation != LK_OP_BEAM;
    if (adjusts) list_sparse();
    if (adjusts || (row.cap > 0 && row.mass_temperature)) scan_again(false);
    return find_best();
}

/* False if the row is refused. */
DEVICE bool answer_exactly() {
    if (!adjust_and_find_best() || row.best == -INFINITY) return false;
    const Candidates whole = {WHOLE_ROW, 0, row.settings.temperature, 1};
    switch (job.operation) {
    case LK_OP_SAMPLE:
    case LK_OP_VERIFY: sample(); break;
    case LK_OP_ARGMAX: put_token(first_token().id); break;
    case LK_OP_TOP_K: write_top(WHOLE_ROW, {0, 1, 0}); break;
    case LK_OP_TOP_LOGPROBS: write_top(WHOLE_ROW, scale_of(whole)); break;
    case LK_OP_LOGSUMEXP:
    case LK_OP_ENTROPY:
    case LK_OP_NLL: reduce(); break;
    case LK_OP_REPORT: write_report(whole, {y_at(row.target), row.target, 0}); break;
    case LK_OP_BEAM: return extend_beam();
    default: summarise_row();
    }
    return true;
}

NOINLINE void finish_row() {
    if (row.status == SKIPPED) {
        if (!thread() && job.operation == LK_OP_NLL) job.numbers[row.index] = 0;
    } else if (row.status == REFUSED || !answer_exactly()) {
        mark_refused();
    }
}

/* A cluster's size is a power of two. */
DEVICE int block_rank_in(int cluster_size) { return (int)blockIdx.x & (cluster_size - 1); }
DEVICE int64_t row_of(int cluster_size) { return blockIdx.x >> (__ffs(cluster_size) - 1); }

NOINLINE bool settles_by_fast_path() {
    const float target_x = job.operation == LK_OP_NLL ? read_token(row.view, row.target) : 0;
    const RowInputs inputs = {row.view, row.table, row.extras, row.index, row.noise, target_x};
    int found = take_fast_path(row.plan, job, inputs);
    if (found >= 0) put_token(found);
    __syncthreads();
    return found != UNSETTLED;
}

/* Shards have a kernel of their own, since their code makes the rest spill more registers. */
template <bool OF_SHARD>
__global__ void __launch_bounds__(LK_THREADS, 2) decide(const __grid_constant__ lk_job given) {
    const bool clustered = given.cluster_size > 1 && given.phase == LK_PHASE_BOTH;
    const int block_rank = block_rank_in(given.cluster_size);
    if (clustered) cluster_arrive_relaxed();
    open_row_together(given, row_of(given.cluster_size));
    if (clustered) cluster_wait(); /* the leader's memory exists once it has started */
    if (row.status == VALID && given.phase != LK_PHASE_DECIDE)
        scan(block_rank,
             clustered && !given.tables ? (Entry *)in_leader(dynamic_shared()) : row.table);
    if (clustered) cluster_arrive();
    if (block_rank || given.phase == LK_PHASE_SCAN) return;
    if (row.uses_noise) draw_ceilings(row.noise, row.begin, row.blocks, row.extras);
    if (clustered) cluster_wait();
    __syncthreads();
    if constexpr (OF_SHARD)
        write_shard_summary(row.status == VALID ? adjust_and_find_best() : row.status == SKIPPED);
    else if (row.status || !row.plan.fast_path || !settles_by_fast_path())
        finish_row();
}

NOINLINE void start_over(const lk_job &given, int64_t index) {
    __syncthreads();
    open_row_together(given, index);
    finish_row();
}

DEVICE int64_t read_column(const lk_column &column, int64_t index, int64_t otherwise) {
    if (!column.bits) return otherwise;
    return as_integer(column, bits_in(column, (const char *)column.data, index));
}

/* False if a value from the device is bad, or the row is to be skipped. */
DEVICE bool read_inputs(const Planned &call, const lk_job &given, RowInputs &inputs) {
    if (call.counts_rows) inputs.noise.sequence = (uint32_t)inputs.index;
    if (call.target.bits) {
        const int64_t target = read_column(call.target, inputs.index, 0);
        if (target < call.begin || target >= call.end || target == given.ignore_index) return false;
        inputs.target_x = read_token(inputs.view, (int)target);
        return true;
    }
    const int64_t seed = read_column(call.seed, inputs.index, 0);
    const int64_t step = read_column(call.step, inputs.index, call.noise.step);
    if (call.seed.bits) inputs.noise.seed = (uint64_t)seed;
    inputs.noise.step = (uint32_t)step;
    return is_seed(call.seed, seed) && step == (uint32_t)step;
}

/* In a cluster this large, the leader leaves the reading to the others and prepares the noise. */
constexpr int MIN_CLUSTER_WITH_IDLE_LEADER = 8;

static __shared__ uint64_t arrivals;

/* The same for rows that the host has planned, which starts to read at once. */
__global__ void __launch_bounds__(LK_THREADS, 1)
    decide_planned(const __grid_constant__ Planned call, const __grid_constant__ lk_job given) {
    const int block_rank = block_rank_in(call.cluster_size),
              blocks = blocks_of(call.begin, call.end);
    const int64_t index = row_of(call.cluster_size);
    const bool clustered = call.cluster_size > 1;
    if (clustered && !block_rank && !thread()) start_counter(&arrivals);
    if (clustered) cluster_arrive_relaxed();
    Entry *table = (Entry *)dynamic_shared();
    const RowView view = view_from(call.data + index * call.row_stride, call.token_stride,
                                   call.dtype, call.begin, call.end);
    const int idle = call.cluster_size >= MIN_CLUSTER_WITH_IDLE_LEADER,
              readers = call.cluster_size - idle;
    const ScanWork work = {view,
                           table,
                           clustered ? leaders_address(&arrivals) : 0,
                           warp() * readers + block_rank - idle,
                           readers * WARPS,
                           call.plan.mass_scale};
    RowInputs inputs = {view, table, (float *)(table + call.slots), index, call.noise, 0};
    bool valid = true;
    await_stream();
    if (!block_rank) {
        if (!idle) prefetch_first_run(work);
        valid = read_inputs(call, given, inputs);
        if (call.plan.fast_path == BY_GUMBEL)
            draw_ceilings(inputs.noise, call.begin, blocks, inputs.ceilings);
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
    const int found = valid ? take_fast_path(call.plan, given, inputs) : UNSETTLED;
    if (found >= 0 && !thread()) ((int64_t *)call.plan.results)[index] = found;
    if (found != UNSETTLED) return;
    if (call.plan.fast_path == BY_LIST)
        draw_ceilings(inputs.noise, call.begin, blocks, inputs.ceilings);
    start_over(given, index);
}
