/* The kernels that give numbers, or a row's best tokens. */
#pragma once

#include "cuts.cuh"

DEVICE void put_value(void *values, lk_dtype dtype, int64_t place, double value) {
    if (dtype == LK_FLOAT32)
        ((float *)values)[place] = lk_narrow(value);
    else
        ((double *)values)[place] = value;
}

DEVICE void put_top(int i, int id, double value) {
    job.top_ids[row.index * job.k + i] = id;
    put_value(job.top_values, job.out_dtype, row.index * job.k + i, value);
}

DEVICE void pad_top(int from, double value) {
    for (int i = from + thread(); i < job.k; i += LK_THREADS) put_top(i, -1, value);
}

/* (y - best) / temperature - log_total, with the row's best as it was when that was summed. */
struct Scale {
    double best, temperature, log_total;
    __device__ __forceinline__ double operator()(double y) const {
        return lk_log_weight(y, best, temperature) - log_total;
    }
};

DEVICE Scale scale_of(const Candidates &candidates) {
    const Mass mass =
        is_whole(candidates) ? reported_mass(candidates.temperature) : candidates_mass(candidates);
    return {row.best, candidates.temperature, log(mass.total)};
}

/* It has room for the k best tokens. */
DEVICE Token *top_list() {
    return job.long_lists.data ? (Token *)part_of(job.long_lists, row.index) : list;
}

NOINLINE void write_top(Token last, Scale scale) {
    Token *tokens = top_list();
    int count = row.k ? list_first(row.k, last, tokens, max(row.k, LK_LIST)) : 0;
    for (int i = thread(); i < count; i += LK_THREADS) put_top(i, tokens[i].id, scale(tokens[i].y));
    pad_top(count, count || !row.k ? -INFINITY : NAN);
}

DEVICE void put_standing(double logprob, int64_t rank) {
    job.numbers[row.index] = logprob;
    job.ranks[row.index] = rank;
}

NOINLINE void write_report(const Candidates &candidates, Token token) {
    const Scale scale = scale_of(candidates);
    const double rank = token.y > -INFINITY ? count_tokens(-INFINITY, token) : 0;
    if (!thread()) put_standing(scale(token.y), rank ? (int64_t)rank : -1);
    write_top(candidates.last, scale);
}

DEVICE void fill_numbers(const lk_job &given, int64_t index, double value) {
    lk_results all = {};
    all.numbers = given.numbers, all.logsumexps = given.logsumexps, all.entropies = given.entropies;
    lk_fill_numbers(&all, index, value);
}

/* For a row that is refused, or whose slot wants no report. */
NOINLINE void write_no_report() {
    if (job.top_ids) pad_top(0, NAN);
    if (thread()) return;
    fill_numbers(job, row.index, NAN);
    if (job.ranks) job.ranks[row.index] = -1;
}

/* `y` is the target's. */
DEVICE void put_numbers(const lk_job &given, int64_t index, double best, Mass mass,
                        double temperature, double y) {
    const double log_total = log(mass.total), logsumexp = best / temperature + log_total;
    if (given.logsumexps) given.logsumexps[index] = logsumexp;
    if (given.entropies) given.entropies[index] = mass.entropy();
    given.numbers[index] = given.operation == LK_OP_LOGSUMEXP ? logsumexp
                           : given.operation == LK_OP_ENTROPY
                               ? mass.entropy()
                               : fmax(log_total, 0.0) - lk_log_weight(y, best, temperature);
}

NOINLINE void reduce() {
    const double temperature = row.settings.temperature;
    const double y = job.operation == LK_OP_NLL ? y_at(row.target) : 0;
    const Mass mass = reported_mass(temperature);
    if (!thread()) put_numbers(job, row.index, row.best, mass, temperature, y);
}
