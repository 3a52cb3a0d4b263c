/* Writing whole rows, after `decide` has left a summary of each. */
#pragma once

#include "open.cuh"
#include "report.cuh"
#include "stages.cuh"

NOINLINE void summarise_row() {
    lk_summary summary = {row.best, 1, WHOLE_ROW};
    if (job.operation == LK_OP_FILTER) summary.last = cut(false).last;
    if (job.operation == LK_OP_LOG_SOFTMAX)
        summary.total = reported_mass(row.settings.temperature).total;
    if (summary.last.id < 0) summary.best = NAN;
    if (!thread()) job.summaries[row.index] = summary;
}

NOINLINE double log_sum(double a, double b) {
    if (isnan(a) || isnan(b)) return NAN;
    double high = fmax(a, b), low = fmin(a, b);
    return low > -INFINITY ? high + log1p(exp(low - high)) : high;
}

DEVICE void store_own(char *items, int begin, int end, int first, const float y[PER_LANE]) {
    float *floats = (float *)items;
    if (!((uintptr_t)items & 15) && first >= begin && first + 36 <= end) {
        *(float4 *)(floats + first) = {y[0], y[1], y[2], y[3]};
        *(float4 *)(floats + first + 32) = {y[4], y[5], y[6], y[7]};
        return;
    }
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        if (int id = own_id(first, i); id >= begin && id < end) floats[id] = y[i];
}

DEVICE void store_exact(char *items, int first, const double y[PER_LANE]) {
    const int end = row.begin + job.width;
    float narrow[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        int id = own_id(first, i);
        double value = y[i];
        if (id < row.begin || id >= end) continue;
        if (job.accumulates)
            value = log_sum(value, job.out_dtype == LK_FLOAT32 ? ((float *)items)[id]
                                                               : ((double *)items)[id]);
        if (job.out_dtype == LK_FLOAT64) ((double *)items)[id] = value;
        narrow[i] = lk_narrow(value);
    }
    if (job.out_dtype == LK_FLOAT32) store_own(items, row.begin, end, first, narrow);
}

__global__ void __launch_bounds__(LK_THREADS, 2)
    write_rows(const __grid_constant__ Row planned, const __grid_constant__ lk_job given) {
    open_row<false>(planned, given, blockIdx.x / given.cluster_size, 0, 0);
    if (!thread() && row.marked && moves_tokens()) /* That there are some is all that it needs. */
        row.sparse = {(double *)part_of(job.long_sparse, row.index), nullptr, nullptr, 1};
    __syncthreads();
    const lk_summary summary = job.summaries[row.index];
    const double temperature = row.settings.temperature, shift = job.shift - log(summary.total);
    char *items = start_of(job.out, row.index) - row.begin * lk_item_size(job.out_dtype);
    for (int block = (int)(blockIdx.x % job.cluster_size) * OCTETS + thread() / 8;
         block < blocks_of(row.begin, row.begin + job.width); block += job.cluster_size * OCTETS) {
        double y[PER_LANE];
        const int first = first_own_id(block);
        if (row.bare) {
            float x[PER_LANE];
            load_own(row.view, first, x);
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) y[i] = x[i];
        } else if (!isnan(summary.best)) {
            double loaded[PER_LANE]; /* apart from y, which can then stay in registers */
            load_y(block, true, loaded);
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) y[i] = loaded[i];
        }
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            if (isnan(summary.best))
                y[i] = NAN;
            else if (job.operation == LK_OP_LOG_SOFTMAX)
                y[i] = lk_log_weight(y[i], summary.best, temperature) + shift;
            else if (!is_within({y[i], own_id(first, i), 0}, summary.last))
                y[i] = -INFINITY;
        }
        store_exact(items, first, y);
    }
}
