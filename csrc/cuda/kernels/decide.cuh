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

DEVICE void sample() {
    const lk_settings &settings = row.settings;
    const bool reports = job.numbers && row.sampler->final_logprobs;
    const bool tests_ratio = job.by_ratio && row.target >= 0;
    if (row.races && settings.top_k <= 0 && settings.top_p == 1 && settings.min_p == 0 &&
        !reports && !tests_ratio)
        return give(race_blocks(WHOLE_ROW, settings.temperature));
    Pool pool = cut(row.races && !reports && !tests_ratio);
    Token token = tests_ratio ? by_ratio(pool) : draw(pool);
    give(token);
    if (reports && token.id >= 0) write_report(pool, token);
}

/* False if the row is refused. */
DEVICE bool answer() {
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

__global__ void __launch_bounds__(LK_THREADS, 2) decide(const __grid_constant__ lk_job given) {
    const bool clustered = given.team > 1 && given.phase == LK_PHASE_BOTH;
    /* Teams have a power of two of members. */
    const int member = (int)blockIdx.x & (given.team - 1);
    if (clustered) team_starts();
    take_job(given);
    await_stream();
    if (!thread()) {
        open_row(blockIdx.x >> (__ffs(given.team) - 1));
        residual.on = false;
    }
    __syncthreads();
    if (clustered) team_waits(); /* the leader's memory exists once it has started */
    const bool sound = row.standing == SOUND;
    if (sound && given.phase != LK_PHASE_DECIDE)
        scan(member, clustered && !given.tables ? (Entry *)in_leader(dynamic_shared()) : row.table);
    if (clustered) team_arrives();
    if (member || given.phase == LK_PHASE_SCAN) return;
    if (sound && row.races) draw_ceilings();
    if (clustered) team_waits();
    __syncthreads();
    if (row.standing == PASSED_OVER) {
        if (!thread() && job.operation == LK_OP_NLL) job.numbers[row.index] = 0;
    } else if (!sound || !answer()) {
        mark_refused();
    }
}
