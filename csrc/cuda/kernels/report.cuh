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
    return {row.best, candidates.temperature, log(candidates_mass(candidates, false))};
}

/* It has room for the k best tokens. */
DEVICE Token *top_list() {
    return job.long_lists ? (Token *)(job.long_lists + row.index * job.list_stride) : list;
}

NOINLINE void write_top(Token last, Scale scale) {
    if (!job.k) return;
    Token *tokens = top_list();
    int count = list_first(job.k, last, tokens, max(job.k, LK_LIST));
    for (int i = thread(); i < count; i += LK_THREADS) put_top(i, tokens[i].id, scale(tokens[i].y));
    pad_top(count, count ? -INFINITY : NAN);
}

NOINLINE void write_report(const Candidates &candidates, Token token) {
    Scale scale = scale_of(candidates);
    double before = 0;
    if (token.y > -INFINITY) visit_tokens(-INFINITY, token, [&](Token) { before++; });
    before = block_sum(before);
    if (!thread()) {
        job.numbers[row.index] = scale(token.y);
        job.ranks[row.index] = before ? (int64_t)before : -1;
    }
    write_top(candidates.last, scale);
}

NOINLINE void reduce() {
    const double temperature = row.settings.temperature;
    double y = job.operation == LK_OP_NLL ? y_at(row.target) : 0;
    Mass mass = reported_mass(temperature);
    if (thread()) return;
    double log_total = log(mass.total);
    job.numbers[row.index] = job.operation == LK_OP_LOGSUMEXP ? row.best / temperature + log_total
                             : job.operation == LK_OP_ENTROPY
                                 ? fmax(log_total - mass.moment / mass.total, 0.0)
                                 : fmax(log_total, 0.0) - lk_log_weight(y, row.best, temperature);
}
