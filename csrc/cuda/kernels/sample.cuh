/* The exact draw of any row, and what it leaves in the slot. */
#pragma once

#include "plan.cuh"
#include "report.cuh"
#include "stages.cuh"
#include "verify.cuh"

DEVICE void put_token(int token) {
    if (thread()) return;
    job.tokens[row.index] = token;
    if (!row.slot || job.operation != LK_OP_SAMPLE) return;
    *(int *)(row.slot + lk_token_offset(slot.length)) = token;
    ((lk_slot *)row.slot)->length = slot.length + 1;
}

DEVICE bool reports_final() { return job.numbers && slot.config.final_logprobs; }

/* Makes mirostat's cut or adaptive-p's y. Returns the scale on which they measure the winner. */
NOINLINE Scale follow_mu(Candidates &candidates, double mu, bool only_draws) {
    const int64_t version = slot.config.mirostat;
    if (version == 1) cut_mirostat_1(candidates, mu);
    if (version == 2) keep_from(candidates, least_with_probability(candidates, exp2(-mu)), 1);
    if (candidates.last.id < 0) return {};
    const double total = candidates_mass(candidates).total;
    const Scale measured = {row.best, candidates.temperature, log(total)};
    if (!version) adapt(candidates, total, mu, only_draws);
    return measured;
}

/* -1 if the row is refused. */
NOINLINE int sample() {
    const bool has_mu = row.slot && slot.has_mu, tests_ratio = job.by_ratio && row.target >= 0;
    const bool only_draws = row.uses_noise && !reports_final() && !tests_ratio;
    const double mu = has_mu ? current_mu() : 0;
    Candidates candidates = cut(only_draws && !has_mu);
    const Scale measured =
        has_mu && candidates.last.id >= 0 ? follow_mu(candidates, mu, only_draws) : Scale{};
    const Token token = tests_ratio ? by_ratio(candidates) : draw(candidates);
    if (token.id < 0) return -1;
    if (has_mu && !thread())
        mu_after(history_length()) =
            lk_next_mu(&slot.config, mu, measured(unadapted_y_at(token.id)));
    if (reports_final()) write_report(candidates, token);
    return token.id;
}

DEVICE Plan plan_of_raw_report() {
    Plan plan = {};
    plan.operation = LK_OP_REPORT;
    plan.fast_path = BY_LIST;
    plan.k = row.k;
    plan.temperature = 1;
    plan.cut_scale = (float)LOG2E;
    return plan;
}

/* Turns the row into a report on the model's own distribution, whose table the scan has filled. */
DEVICE void reopen_raw(int token) {
    __syncthreads();
    if (!thread()) {
        row.target = token;
        row.marked = row.is_adapted = row.uses_noise = false;
        row.sparse.count = 0;
        row.sums_temperature = 0;
        row.bare = row.plain = row.exact_tops = row.single && row.cap == 0;
        row.table = raw_table_of(row.table);
        row.settings.temperature = 1;
        row.mass_temperature = job.wide ? 0 : 1;
        row.mass_scale = job.wide ? 0 : LOG2E;
        row.plan = plan_of_raw_report();
        if (!suits_fast_paths(row) || row.k > MAX_FAST_K) row.plan.fast_path = NO_FAST_PATH;
    }
    __syncthreads();
    if (row.single) return;
    ScanWork work = share_of(row.view, 0, 1, 0);
    work.table = row.table;
    scan_exactly(work);
    __syncthreads();
}
