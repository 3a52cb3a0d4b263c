/* The main kernel. A *team* of thread blocks reads a row once, into a table in its leader's shared
 * memory, and the leader answers from that. Without clusters, these are two launches. */
#pragma once

#include "beam.cuh"
#include "verify.cuh"
#include "write.cuh"

OUTLINED void mark_refused() {
    if (job.top_ids) pad_top(0, NAN);
    if (thread()) return;
    if (job.tokens) job.tokens[row.index] = -1;
    if (job.numbers) job.numbers[row.index] = NAN;
    if (job.ranks) job.ranks[row.index] = -1;
    if (job.summaries) job.summaries[row.index] = {NAN, 1, WHOLE_ROW};
}

DEVICE void give(Token token) {
    if (thread()) return;
    job.tokens[row.index] = token.id;
    if (!row.sampler || job.operation != LK_OP_SAMPLE || token.id < 0) return;
    row.history[0] = (uint32_t)row.recorded + 1;
    row.history[1 + row.recorded] = (uint32_t)token.id;
}

OUTLINED void cut_and_draw(bool reports, bool tests_ratio) {
    Pool pool = cut(row.races && !reports && !tests_ratio);
    Token token = tests_ratio ? by_ratio(pool) : draw(pool);
    give(token);
    if (reports && token.id >= 0) write_report(pool, token);
}

DEVICE void sample() {
    const lk_settings &settings = row.settings;
    const bool reports = job.numbers && row.sampler->final_logprobs;
    const bool tests_ratio = job.by_ratio && row.target >= 0;
    const bool uncut = settings.top_k <= 0 && settings.top_p == 1 && settings.min_p == 0;
    if (reports || tests_ratio || !(settings.temperature == 0 || (row.races && uncut)))
        cut_and_draw(reports, tests_ratio);
    else
        give(row.races ? race_blocks(WHOLE_ROW, settings.temperature) : first_token());
}

/* False if the row is refused. */
OUTLINED bool answer() {
    const bool adjusts = job.sparse && job.operation != LK_OP_BEAM;
    if (adjusts) list_sparse();
    if (adjusts || (row.cap > 0 && row.mass_temperature)) scan_again(false);
    if (!find_best() || row.best == -INFINITY) return false;
    const Pool whole = {WHOLE_ROW, 0, row.settings.temperature, 1};
    switch (job.operation) {
    case LK_OP_SAMPLE:
    case LK_OP_VERIFY: sample(); break;
    case LK_OP_ARGMAX: give(first_token()); break;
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

DEVICE void scan_any_row(const lk_job &given, int member, int64_t index) {
    const bool clustered = given.team > 1 && given.phase == LK_PHASE_BOTH;
    if (clustered) team_starts();
    take_job(given);
    await_stream();
    if (!warp()) {
        if (!lane()) open_row(index);
        __syncwarp();
        if (given.has_draw_columns) read_draw_columns();
    }
    __syncthreads();
    if (clustered) team_waits(); /* the leader's memory exists once it has started */
    if (row.standing == SOUND && given.phase != LK_PHASE_DECIDE)
        scan(member, clustered && !given.tables ? (Entry *)in_leader(dynamic_shared()) : row.table);
    if (clustered) team_arrives();
    if (member || given.phase == LK_PHASE_SCAN) return;
    if (row.races) draw_ceilings();
    if (clustered) team_waits();
}

static __shared__ uint64_t arrivals;

/* The host has planned the row, so all warps but one start reading at once. */
DEVICE void scan_planned_row(const lk_job &given, const Row &planned, int member, int64_t index) {
    const bool clustered = given.team > 1;
    if (clustered && !member && !thread()) expect_bytes(&arrivals, planned.blocks * sizeof(Entry));
    if (clustered) team_starts();
    if (!member) copy_argument(row, planned), take_job(given);
    await_stream();
    if (member || warp()) {
        const lk_source &source = given.source;
        const char *items =
            source.rows.data + index * source.rows.stride - planned.begin * source.token_stride;
        sweep_bare(source.dtype,
                   {items, source.token_stride, (Entry *)dynamic_shared(),
                    clustered ? leaders_address(&arrivals) : 0, planned.begin, planned.end,
                    4 * (member * WARPS + warp() - 1), 4 * (given.team * WARPS - 1),
                    (float)planned.mass_scale, is_packed(source, items)});
    } else {
        if (!lane()) place_row(index);
        __syncwarp();
        if (given.has_draw_columns) read_draw_columns();
        if (clustered) team_waits();
    }
    if (member) return;
    if (planned.races) __syncthreads(), draw_ceilings();
    if (clustered) await_bytes(&arrivals);
}

/* Whether the rows of a call are alike and bare, and if so their plan. */
inline bool plan_on_host(const lk_job &given, Row &planned) {
    planned = {};
    planned.settings = given.settings;
    planned.target = -1;
    plan_row(given, planned);
    /* A large batch should not read the rows that it ignores. */
    bool may_pass_over = given.operation == LK_OP_NLL && given.team == 1;
    return planned.bare && !given.samplers && !given.row_settings && !given.has_setting_columns &&
           !given.source.rows.offsets && !given.tables && given.operation != LK_OP_ENTROPY &&
           !may_pass_over;
}

__global__ void __launch_bounds__(LK_THREADS, 2)
    decide(bool is_planned, const __grid_constant__ Row planned,
           const __grid_constant__ lk_job given) {
    /* Teams have a power of two of members. */
    const int member = (int)blockIdx.x & (given.team - 1);
    const int64_t index = blockIdx.x >> (__ffs(given.team) - 1);
    if (is_planned)
        scan_planned_row(given, planned, member, index);
    else
        scan_any_row(given, member, index);
    if (member || given.phase == LK_PHASE_SCAN) return;
    __syncthreads();
    if (row.standing == PASSED_OVER) {
        if (!thread() && job.operation == LK_OP_NLL) job.numbers[row.index] = 0;
    } else if (row.standing == REFUSED || !answer()) {
        mark_refused();
    }
}
