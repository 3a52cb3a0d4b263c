/* The main kernel. A *team* of thread blocks reads a row once, into a table in its leader's shared
 * memory, and the leader answers from that. Without clusters, these are two launches. */
#pragma once

#include "beam.cuh"
#include "map.cuh"
#include "shard.cuh"
#include "shortcuts.cuh"
#include "verify.cuh"

OUTLINED void mark_refused() {
    if (job.top_ids) pad_top(0, NAN);
    if (thread()) return;
    if (job.tokens) job.tokens[row.index] = -1;
    if (job.numbers) job.numbers[row.index] = NAN;
    if (job.ranks) job.ranks[row.index] = -1;
    if (job.summaries) job.summaries[row.index] = {NAN, 1, WHOLE_ROW};
}

DEVICE void give(int token) {
    if (thread()) return;
    job.tokens[row.index] = token;
    if (!row.sampler || job.operation != LK_OP_SAMPLE || token < 0) return;
    row.history[0] = (uint32_t)row.recorded + 1;
    row.history[1 + row.recorded] = (uint32_t)token;
}

OUTLINED void sample() {
    const bool reports = job.numbers && row.sampler->final_logprobs;
    const bool tests_ratio = job.by_ratio && row.target >= 0;
    Pool pool = cut(row.races && !reports && !tests_ratio);
    Token token = tests_ratio ? by_ratio(pool) : draw(pool);
    give(token.id);
    if (reports && token.id >= 0) write_report(pool, token);
}

/* False if the row is refused. */
DEVICE bool answer_exactly() {
    const bool adjusts = job.sparse && job.operation != LK_OP_BEAM;
    if (adjusts) list_sparse();
    if (adjusts || (row.cap > 0 && row.mass_temperature)) scan_again(false);
    if (!find_best()) return false;
    if (job.operation == LK_OP_SUMMARISE) return true; /* a shard may have no token left */
    if (row.best == -INFINITY) return false;
    const Pool whole = {WHOLE_ROW, 0, row.settings.temperature, 1};
    switch (job.operation) {
    case LK_OP_SAMPLE:
    case LK_OP_VERIFY: sample(); break;
    case LK_OP_ARGMAX: give(first_token().id); break;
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

OUTLINED void conclude() {
    const bool is_sound = row.standing == SOUND ? answer_exactly() : row.standing == PASSED_OVER;
    if (job.operation == LK_OP_SUMMARISE)
        write_shard_summary(is_sound);
    else if (!is_sound)
        mark_refused();
    else if (row.standing == PASSED_OVER && job.operation == LK_OP_NLL && !thread())
        job.numbers[row.index] = 0;
}

/* Teams have a power of two of members. */
DEVICE int member_of(int team) { return (int)blockIdx.x & (team - 1); }
DEVICE int64_t row_of(int team) { return blockIdx.x >> (__ffs(team) - 1); }

OUTLINED bool settles_by_shortcut() {
    const float target_x = job.operation == LK_OP_NLL ? read_token(row.line, row.target) : 0;
    const Turn turn = {row.line, row.table, row.extras, row.index, row.noise, target_x};
    int found = take_shortcut(row.plan, job, turn);
    if (found >= 0) give(found);
    __syncthreads();
    return found != UNSETTLED;
}

__global__ void __launch_bounds__(LK_THREADS, 2) decide(const __grid_constant__ lk_job given) {
    const bool clustered = given.team > 1 && given.phase == LK_PHASE_BOTH;
    const int member = member_of(given.team);
    if (clustered) team_starts();
    open_row_together(given, row_of(given.team));
    if (clustered) team_waits(); /* the leader's memory exists once it has started */
    if (row.standing == SOUND && given.phase != LK_PHASE_DECIDE)
        scan(member, clustered && !given.tables ? (Entry *)in_leader(dynamic_shared()) : row.table);
    if (clustered) team_arrives();
    if (member || given.phase == LK_PHASE_SCAN) return;
    if (row.races) draw_ceilings(row.noise, row.begin, row.blocks, row.extras);
    if (clustered) team_waits();
    __syncthreads();
    if (row.standing || !row.plan.shortcut || !settles_by_shortcut()) conclude();
}

OUTLINED void start_over(const lk_job &given, int64_t index) {
    __syncthreads();
    open_row_together(given, index);
    conclude();
}

DEVICE int64_t read_column(const lk_column &column, int64_t index, int64_t otherwise) {
    if (!column.bits) return otherwise;
    return as_integer(column, bits_in(column, (const char *)column.data, index));
}

/* False if a value from the device is bad, or the row is to be passed over. */
DEVICE bool read_turn(const Planned &call, const lk_job &given, Turn &turn) {
    if (call.counts_rows) turn.noise.sequence = (uint32_t)turn.index;
    if (call.target.bits) {
        const int64_t target = read_column(call.target, turn.index, 0);
        if (target < call.begin || target >= call.end || target == given.ignore_index) return false;
        turn.target_x = read_token(turn.line, (int)target);
        return true;
    }
    const int64_t seed = read_column(call.seed, turn.index, 0);
    const int64_t step = read_column(call.step, turn.index, call.noise.step);
    if (call.seed.bits) turn.noise.seed = (uint64_t)seed;
    turn.noise.step = (uint32_t)step;
    return is_seed(call.seed, seed) && step == (uint32_t)step;
}

/* A leader with this many members leaves the reading to them, and prepares the noise meanwhile. */
constexpr int LEAST_TEAM_WITH_IDLE_LEADER = 8;

static __shared__ uint64_t arrivals;

/* The same for rows that the host has planned, which starts to read at once. */
__global__ void __launch_bounds__(LK_THREADS, 1)
    decide_planned(const __grid_constant__ Planned call, const __grid_constant__ lk_job given) {
    const int member = member_of(call.team), blocks = blocks_of(call.begin, call.end);
    const int64_t index = row_of(call.team);
    const bool clustered = call.team > 1;
    if (clustered && !member && !thread()) start_counter(&arrivals);
    if (clustered) team_starts();
    Entry *table = (Entry *)dynamic_shared();
    const Line line = line_from(call.data + index * call.row_stride, call.token_stride, call.dtype,
                                call.begin, call.end);
    const int idle = call.team >= LEAST_TEAM_WITH_IDLE_LEADER, readers = call.team - idle;
    const Sweep sweep = {line,
                         table,
                         clustered ? leaders_address(&arrivals) : 0,
                         warp() * readers + member - idle,
                         readers * WARPS,
                         call.plan.mass_scale};
    Turn turn = {line, table, (float *)(table + call.slots), index, call.noise, 0};
    bool sound = true;
    await_stream();
    if (!member) {
        if (!idle) prefetch_first_run(sweep);
        sound = read_turn(call, given, turn);
        if (call.plan.shortcut == BY_RACE)
            draw_ceilings(turn.noise, call.begin, blocks, turn.ceilings);
    }
    if (member >= idle)
        sweep_bare(sweep);
    else
        team_waits();
    if (member) return;
    if (clustered && !thread()) expect_bytes(&arrivals, blocks * sizeof(Entry));
    if (clustered)
        await_bytes(&arrivals);
    else
        __syncthreads();
    const int found = sound ? take_shortcut(call.plan, given, turn) : UNSETTLED;
    if (found >= 0 && !thread()) ((int64_t *)call.plan.results)[index] = found;
    if (found != UNSETTLED) return;
    if (call.plan.shortcut == BY_LIST) draw_ceilings(turn.noise, call.begin, blocks, turn.ceilings);
    start_over(given, index);
}
