/* Writing whole rows, after `decide` has left a summary of each. */
#pragma once

#include "open.cuh"
#include "report.cuh"
#include "sparse.cuh"

OUTLINED void summarise_row() {
    lk_summary summary = {row.best, 1, WHOLE_ROW};
    if (job.operation == LK_OP_FILTER) summary.last = cut(false).last;
    if (job.operation == LK_OP_LOG_SOFTMAX)
        summary.total = reported_mass(row.settings.temperature).total;
    if (summary.last.id < 0) summary.best = NAN;
    if (!thread()) job.summaries[row.index] = summary;
}

OUTLINED double log_sum(double a, double b) {
    if (isnan(a) || isnan(b)) return NAN;
    double high = fmax(a, b), low = fmin(a, b);
    return low > -INFINITY ? high + log1p(exp(low - high)) : high;
}

/* Within 4.2e-7: tanhf has 2 ulp, and three roundings add half of one each. */
DEVICE void load_capped_quickly(int block, double y[OWN]) {
    const float cap = (float)row.cap, ban = (float)lk_lowest_finite(job.source.dtype);
    float x[OWN];
    load_narrow(job.source, row.items, row.packed, first_own_id(block), x);
    const double reciprocal = 1 / row.cap;
#pragma unroll
    for (int i = 0; i < OWN; i++)
        y[i] = x[i] <= ban ? -INFINITY : cap * tanhf((float)(x[i] * reciprocal));
}

DEVICE void store_own(char *line, int first, const double y[OWN]) {
    const int end = row.begin + job.width;
    if (job.out_dtype == LK_FLOAT32 && !((uintptr_t)line & 15) && first >= row.begin &&
        first + 36 <= end && !job.accumulates) {
#pragma unroll
        for (int i = 0; i < OWN; i += 4)
            ((float4 *)line)[own_id(first, i) / 4] = {lk_narrow(y[i]), lk_narrow(y[i + 1]),
                                                      lk_narrow(y[i + 2]), lk_narrow(y[i + 3])};
        return;
    }
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        int id = own_id(first, i);
        if (id < row.begin || id >= end) continue;
        double value = y[i];
        if (job.accumulates)
            value = log_sum(value, job.out_dtype == LK_FLOAT32 ? ((float *)line)[id]
                                                               : ((double *)line)[id]);
        put_value(line, job.out_dtype, id, value);
    }
}

__global__ void __launch_bounds__(LK_THREADS, 2) write_rows(const __grid_constant__ lk_job given) {
    take_job(given);
    if (!thread()) {
        open_row(blockIdx.x / job.team);
        if (job.sparse) use_sparse();
    }
    __syncthreads();
    const lk_summary summary = job.summaries[row.index];
    const bool logprobs = job.operation == LK_OP_LOG_SOFTMAX, whole = summary.last.y == -INFINITY;
    const bool quick_cap = row.single && !row.masked && !row.has_sparse && whole && !logprobs &&
                           row.cap > 1e-4 && row.cap < 1e4;
    const double temperature = row.settings.temperature, shift = job.shift - log(summary.total);
    const bool divides = job.wide || !(temperature > 1e-300 && temperature < 1e300);
    const double reciprocal = 1 / temperature;
    char *line = start_of(job.out, row.index) - row.begin * lk_item_size(job.out_dtype);
    const int blocks = (row.begin + job.width + LK_BLOCK - 1) / LK_BLOCK - row.first_block;
    for (int block = (int)(blockIdx.x % job.team) * OCTETS + thread() / 8; block < blocks;
         block += job.team * OCTETS) {
        double y[OWN];
        int first = first_own_id(block);
        if (isnan(summary.best)) {
#pragma unroll
            for (double &each : y) each = NAN;
        } else {
            quick_cap ? load_capped_quickly(block, y) : load_y(block, y);
#pragma unroll
            for (int i = 0; i < OWN; i++) {
                if (logprobs)
                    y[i] = (divides ? lk_log_weight(y[i], summary.best, temperature)
                                    : (y[i] - summary.best) * reciprocal) +
                           shift;
                else if (!whole && !is_within({y[i], own_id(first, i), 0}, summary.last))
                    y[i] = -INFINITY;
            }
        }
        store_own(line, first, y);
    }
}
