/* Writing whole rows that the host has planned: each token's result needs only its own logits. */
#pragma once

#include "write.cuh"

/* Whether `map_rows` can do the job. For LK_OP_ADJUST it then validates the rows itself. */
inline bool can_map(const lk_job &given, const Row &first) {
    if (first.masked || given.sparse || given.plausibility_tops || given.wide ||
        given.accumulates || given.uploaded || given.out.offsets)
        return false;
    if (given.operation != LK_OP_ADJUST)
        return first.bare && (given.operation == LK_OP_FILTER || first.mass_temperature);
    const lk_source *sources = (const lk_source *)((const char *)given.staging + given.sources);
    for (int i = 1; i < given.source_count; i++)
        if (sources[i].rows.offsets) return false;
    return first.cap == 0 || (first.single && first.cap > 1e-4 && first.cap < 1e4);
}

enum { SAW_BAD = 1, SAW_FINITE = 2 };

static __shared__ int seen_by_block[LK_MAX_CLUSTER_SIZE];

/* Softcap is within 4.2e-7: tanhf has 2 ulp, and three roundings add half of one each. */
DEVICE void load_adjusted_quickly(const Planned &call, const lk_job &given, int64_t index,
                                  int first, int ahead, float y[PER_LANE]) {
    const double cap = given.settings.softcap;
    const lk_source *sources = (const lk_source *)((const char *)given.staging + given.sources);
    Merged merged[PER_LANE];
#pragma unroll 1
    for (int m = 0; m < given.source_count; m++) {
        const lk_source &source = m ? sources[m] : given.source;
        const RowView view = view_from(source.rows.data + index * source.rows.stride,
                                       source.token_stride, source.dtype, call.begin, call.end);
        if (!(lane() & 3)) prefetch_own(view, (first & -LK_BLOCK) + 8 * (lane() & 4) + ahead);
        load_own(view, first, y);
        if (given.source_count == 1 && source.weight == 1) break;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            merged[i].add(y[i], source.weight, -INFINITY);
            if (m + 1 == given.source_count) y[i] = lk_narrow(merged[i].x());
        }
    }
    if (cap == 0) return;
    const float narrow = (float)cap, ban = (float)lk_lowest_finite(call.dtype);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        y[i] = y[i] <= ban       ? -INFINITY
               : y[i] < INFINITY ? narrow * tanhf(y[i] * call.plan.cut_scale)
                                 : NAN;
}

__global__ void __launch_bounds__(LK_THREADS, 2)
    map_rows(const __grid_constant__ Planned call, const __grid_constant__ lk_job given) {
    const bool validates = given.operation == LK_OP_ADJUST,
               clustered = validates && call.cluster_size > 1;
    const int block_rank = (int)(blockIdx.x % call.cluster_size), end = call.begin + given.width;
    const int64_t index = blockIdx.x / call.cluster_size;
    char *items = given.out.data + index * given.out.stride - call.begin * 4;
    if (clustered) cluster_arrive_relaxed();
    await_stream();
    const lk_summary summary = validates ? lk_summary{0, 1, WHOLE_ROW} : given.summaries[index];
    const float best = (float)summary.best, shift = (float)given.shift - logf((float)summary.total);
    const float least = __double2float_ru(summary.last.y);
    const int last_id = least == summary.last.y ? summary.last.id : INT_MAX;
    float most = -INFINITY;
#pragma unroll 1
    for (int block = block_rank * OCTETS + thread() / 8; block < blocks_of(call.begin, end);
         block += call.cluster_size * OCTETS) {
        const int first = first_own_id(call.begin, block);
        float y[PER_LANE];
        load_adjusted_quickly(call, given, index, first, 2 * call.cluster_size * OCTETS * LK_BLOCK,
                              y);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            if (validates)
                most = max_or_nan(most, y[i]);
            else if (given.operation == LK_OP_LOG_SOFTMAX) /* halved, so that it cannot overflow */
                y[i] = fmaf(fmaf(y[i], 0.5f, -0.5f * best), call.plan.cut_scale, shift);
            else if (!(y[i] > least || (y[i] == least && own_id(first, i) <= last_id)))
                y[i] = -INFINITY;
            if (isnan(best)) y[i] = NAN;
        }
        store_own(items, call.begin, end, first, y);
    }
    if (!validates) return;

    int seen = (__syncthreads_count(!(most < INFINITY)) ? SAW_BAD : 0) |
               (__syncthreads_count(most > -INFINITY) ? SAW_FINITE : 0);
    if (clustered) {
        cluster_wait();
        if (!thread()) ((int *)in_leader((char *)seen_by_block))[block_rank] = seen;
        cluster_arrive();
        if (block_rank) return;
        cluster_wait();
        for (int other = 1; other < call.cluster_size; other++) seen |= seen_by_block[other];
    }
    if (seen == SAW_FINITE) return;
    for (int id = call.begin + thread(); id < end; id += LK_THREADS) ((float *)items)[id] = NAN;
}
