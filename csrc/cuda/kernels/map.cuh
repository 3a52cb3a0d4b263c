/* Writing whole rows that the host has planned: each token's result needs only its own logits. */
#pragma once

#include "write.cuh"

/* Whether `map_rows` can do the job. For LK_OP_ADJUST it then needs no summaries. */
inline bool can_map(const lk_job &given, const Row &first) {
    if (given.mask_kind || given.bias_count || given.plausibility_tops || given.wide ||
        given.accumulates || given.uploaded || given.out.offsets)
        return false;
    if (given.operation != LK_OP_ADJUST)
        return first.bare && (given.operation == LK_OP_FILTER || first.mass_temperature);
    const lk_source *sources = (const lk_source *)((const char *)given.staging + given.sources);
    for (int i = 1; i < given.source_count; i++)
        if (sources[i].rows.offsets) return false;
    return first.cap == 0 || (first.single && is_moderate_cap(first.cap));
}

enum { SAW_BAD = 1, SAW_FINITE = 2 };

/* Softcap is within 4.2e-7: tanhf has 2 ulp, and three roundings add half of one each. */
DEVICE void load_adjusted_quickly(const Planned &call, const lk_job &given, int64_t index,
                                  int first, float y[PER_LANE]) {
    const double cap = given.settings.softcap;
    const lk_source *sources = (const lk_source *)((const char *)given.staging + given.sources);
    Merged merged[PER_LANE];
    auto view_at = [&](const lk_source &source) {
        return view_from(source.rows.data + index * source.rows.stride, source.token_stride,
                         source.dtype, call.begin, call.end);
    };
    const int line = (first & -LK_BLOCK) + 8 * (lane() & 4);
    const int ahead = line + call.cluster_size * OCTETS * LK_BLOCK;
#pragma unroll 1
    for (int m = 0; m < given.source_count; m++) {
        const lk_source &source = m ? sources[m] : given.source;
        const RowView view = view_at(source);
        if (!(lane() & 3) && m + 1 < given.source_count)
            prefetch_own(view_at(sources[m + 1]), line);
        if (!(lane() & 3) && ahead < call.end) prefetch_own(view, ahead);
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
    const bool validates = given.flags;
    const int block_rank = (int)(blockIdx.x % call.cluster_size), end = call.begin + given.width;
    const int64_t index = blockIdx.x / call.cluster_size;
    char *items = given.out.data + index * given.out.stride - call.begin * 4;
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
        load_adjusted_quickly(call, given, index, first, y);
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
    if (!thread()) given.flags[blockIdx.x] = (uint8_t)seen;
}

/* Fills a row with NaN if `map_rows` saw a bad token in it, or no finite one. */
__global__ void __launch_bounds__(LK_THREADS) refuse_rows(const __grid_constant__ lk_job given) {
    await_stream();
    int seen = 0;
    FOR_SHARE(part, 0, given.cluster_size)
        seen |= given.flags[blockIdx.x * given.cluster_size + part];
    if (__syncthreads_count(seen & SAW_FINITE) && !__syncthreads_count(seen & SAW_BAD)) return;
    float *items = (float *)(given.out.data + blockIdx.x * given.out.stride);
    FOR_SHARE(i, 0, given.width) items[i] = NAN;
}
