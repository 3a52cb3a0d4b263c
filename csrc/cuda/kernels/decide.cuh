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
    if (row.mass_temperature && (row.cap > 0 || row.has_sparse)) scan_again();
    return find_best();
}

NOINLINE int answer_exactly() {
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

NOINLINE int answer_quickly() {
    const double target_y = row.target >= 0 && row.plan.operation != LK_OP_VERIFY ? y_at(row.target) : 0;
    const RowInputs inputs = {row.view,  row.table,  row.extras, row.index,
                              row.noise, row.target, target_y};
    const Plan plan = row.plan;
    return take_fast_path<true>(plan, job, inputs);
}

/* Of the fast paths, only one needs the bounds on the noise. */
DEVICE bool lacks_ceilings() { return row.uses_noise && row.plan.fast_path == BY_LIST; }

DEVICE int answer(bool tries_fast_path) {
    const int found = tries_fast_path && row.plan.fast_path ? answer_quickly() : (int)UNSETTLED;
    if (found != UNSETTLED) return found;
    if (lacks_ceilings()) draw_ceilings(row.noise, row.begin, row.blocks, row.extras);
    __syncthreads();
    return answer_exactly();
}

NOINLINE void finish_row(bool tries_fast_path) {
    if (row.status == SKIPPED) {
        if (!thread() && job.operation == LK_OP_NLL) job.numbers[row.index] = 0;
        return;
    }
    int found = row.status == VALID ? answer(tries_fast_path) : (int)REFUSAL;
    if (found >= 0) {
        put_token(found);
        if (job.operation != LK_OP_SAMPLE || !job.numbers || reports_final()) return;
        if (!reports_raw()) return write_no_report();
        reopen_raw(found);
        if (answer(true) == REFUSAL) write_no_report();
    } else if (found == REFUSAL) {
        write_no_report();
        if (!thread() && job.tokens) job.tokens[row.index] = -1;
        if (!thread() && job.summaries) job.summaries[row.index] = {NAN, 1, WHOLE_ROW};
    }
}

/* A cluster's size is a power of two. */
DEVICE int block_rank_in(int cluster_size) { return (int)blockIdx.x & (cluster_size - 1); }
DEVICE int64_t row_of(int cluster_size) { return blockIdx.x >> (__ffs(cluster_size) - 1); }

/* The first logits then arrive while the row is set up. A large batch should not read the rows that
 * it ignores. */
DEVICE void prefetch_share(int64_t index, int block_rank, int idle) {
    if (block_rank < idle || job.phase == LK_PHASE_DECIDE || job.source.rows.offsets || job.round ||
        (job.operation == LK_OP_NLL && job.cluster_size == 1))
        return;
    const lk_source &source = job.source;
    const RowView view = view_from(source.rows.data + index * source.rows.stride, source.token_stride,
                                   source.dtype, job.first_id, job.first_id + job.width);
    const ScanWork work = share_of(view, block_rank, job.cluster_size, idle);
    prefetch_run(work, 0), prefetch_run(work, 1);
}

/* Shards have a kernel of their own, since their code makes the rest spill more registers. */
template <bool OF_SHARD>
__global__ void __launch_bounds__(LK_THREADS, 1)
    decide(const __grid_constant__ Row first, const __grid_constant__ lk_job given) {
    const bool clustered = given.cluster_size > 1 && given.phase == LK_PHASE_BOTH;
    const int block_rank = block_rank_in(given.cluster_size);
    const int idle = clustered && given.cluster_size >= MIN_CLUSTER_WITH_IDLE_LEADER;
    const int64_t index = row_of(given.cluster_size);
    if (clustered) cluster_arrive_relaxed();
    take_job(given, first);
    await_stream();
    prefetch_share(index, block_rank, idle);
    open_row(index, block_rank, true);
    if (clustered) cluster_wait(); /* the leader's memory exists once it has started */
    const bool is_valid = row.status == VALID;
    if (is_valid && given.phase != LK_PHASE_DECIDE && block_rank >= idle)
        scan(share_of(row.view, block_rank, given.cluster_size, idle),
             clustered && !given.tables.data ? (Entry *)in_leader(dynamic_shared()) : row.table);
    if (clustered) cluster_arrive();
    if (block_rank || given.phase == LK_PHASE_SCAN) return;
    if (is_valid && row.uses_noise && !lacks_ceilings())
        draw_ceilings(row.noise, row.begin, row.blocks, row.extras);
    if (is_valid && row.marked && moves_tokens()) list_sparse();
    if (clustered) cluster_wait();
    __syncthreads();
    if (row.has_sparse) join_sparse();
    if constexpr (OF_SHARD)
        write_shard_summary(is_valid ? finish_table() : row.status == SKIPPED);
    else
        finish_row(true);
}

NOINLINE void start_over(const Row &first, const lk_job &given, int64_t index) {
    __syncthreads();
    take_job(given, first);
    open_row(index, 0, false);
    finish_row(false);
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
        inputs.target = (int)target;
        inputs.target_y = read_token(inputs.view, inputs.target);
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
    decide_planned(const __grid_constant__ Planned call, const __grid_constant__ Row first, const __grid_constant__ lk_job given) {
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
    RowInputs inputs = {view, table, (float *)(table + call.entries), index, call.noise, -1, 0};
    bool valid = true;
    await_stream();
    if (!block_rank) {
        if (!idle) prefetch_run(work, 0);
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
    const int found = valid ? take_fast_path<false>(call.plan, given, inputs) : UNSETTLED;
    if (found >= 0 && !thread()) ((int64_t *)call.plan.results)[index] = found;
    if (found == UNSETTLED) start_over(first, given, index);
}
