/* The list of sparse tokens: their y after biases and penalties. Only the leader has it. */
#pragma once

#include "scan.cuh"

DEVICE int sparse_count_of(const Marks &marks) {
    return __popc(marks.sparse[0]) + __popc(marks.sparse[1]);
}

/* Gives each block its stretch of the list, and leaves the ids in the counts. */
DEVICE void lay_out_sparse() {
    const Marks *marks = row.marks;
    int own = 0;
    FOR_SHARE(block, 0, row.blocks) own += sparse_count_of(marks[block]);
    const int through = inclusive_scan(own);
    if (lane() == 31) warp_results.whole[0][warp()] = through;
    __syncthreads();
    const int of_warps = inclusive_scan(lane() < WARPS ? warp_results.whole[0][lane()] : 0);
    const int count = __shfl_sync(ALL, of_warps, WARPS - 1);
    int place = __shfl_sync(ALL, of_warps, warp()) - __shfl_sync(ALL, through, 31) + through - own;
    double *y = (double *)part_of(count <= job.short_room ? job.short_sparse : job.long_sparse,
                                  row.index);
    uint32_t *ids = (uint32_t *)(y + count);
    if (!thread()) row.sparse_y = y, row.sparse_counts = ids, row.sparse_count = count;
    int *starts = row.starts;
    const int first_block = row.first_block;
    FOR_SHARE(block, 0, row.blocks) {
        const Marks of_block = marks[block];
        starts[block] = place;
#pragma unroll
        for (int half = 0; half < 2; half++)
            for (uint32_t bits = of_block.sparse[half]; bits; bits &= bits - 1)
                ids[place++] = (first_block + block) * LK_BLOCK + 32 * half + __ffs((int)bits) - 1;
    }
    __syncthreads();
}

DEVICE void read_sparse() {
    constexpr int AT_ONCE = 4;
    const Marker marker;
    const RowView view = row.view;
    double *y = row.sparse_y;
    uint32_t *counts = row.sparse_counts;
    const int count = row.sparse_count;
    const bool plain = row.plain;
#pragma unroll 1
    for (int first = thread(); first < count; first += AT_ONCE * LK_THREADS) {
        int ids[AT_ONCE];
        float x[AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            ids[i] = (int)counts[first + i * LK_THREADS < count ? first + i * LK_THREADS : first];
        if (row.single) gather_tokens<AT_ONCE>(view, ids, x);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int place = first + i * LK_THREADS;
            if (place >= count) break;
            y[place] = !marker.allows(ids[i]) ? -INFINITY
                       : plain                ? x[i]
                                              : dense_y(x_at(ids[i]), ids[i]);
            counts[place] = 0;
        }
    }
    __syncthreads();
}

DEVICE void add_biases(Biases biases) {
    if (!biases.count) return;
    const Marker marker;
    FOR_SHARE(i, 0, biases.count) {
        const lk_bias bias = biases.items[i];
        if (!marker.has((int)bias.id) || bias.offset == -INFINITY) continue;
        double &y = row.sparse_y[marker.place_of((int)bias.id)];
        y = lk_biased(y, bias.offset * row.unit);
    }
    __syncthreads();
}

/* `y = penalised(y, count)` where the count is not 0, which it then is again. */
template <class Penalised> DEVICE void apply_counts(Penalised penalised) {
    double *y = row.sparse_y;
    uint32_t *counts = row.sparse_counts;
    __syncthreads();
    FOR_SHARE(place, 0, row.sparse_count) {
        const uint32_t count = counts[place];
        if (count && y[place] != -INFINITY) y[place] = penalised(y[place], count);
        counts[place] = 0;
    }
    __syncthreads();
}

DEVICE void apply_penalties(double unit) {
    constexpr uint32_t SEEN = 1u << 31;
    const Marker marker;
    uint32_t *counts = row.sparse_counts;
    for_penalised([&](int id, bool counted) {
        if (!marker.has(id)) return;
        uint32_t *count = &counts[marker.place_of(id)];
        counted ? atomicAdd(count, 1u) : atomicOr(count, SEEN);
    });
    const lk_penalties penalties = lk_penalties_of(&slot.config);
    const double zero = row.zero;
    apply_counts([&](double y, uint32_t count) {
        return lk_penalised(y, penalties, (int32_t)(count & ~SEEN), zero, unit);
    });
}

NOINLINE void apply_dry(double unit) {
    const int longest = dry_longest(), start = window_start(slot.config.dry_window);
    const int least = (int)slot.config.dry_allowed_length;
    if (longest < least) return;
    const Marker marker;
    int *lengths = (int *)row.sparse_counts;
    for_repeats(start, [&](int place) {
        const int id = history_at(place + 1), most = min(longest, place + 1 - start);
        if (!marker.has(id) || set_has(slot.dry_exempt, id)) return;
        int *known = &lengths[marker.place_of(id)];
        /* In a text that loops, the first repeats that are measured spare the others. */
        if (atomicMax(known, 0) < most) atomicMax(known, repeat_length(place, most));
    });
    apply_counts([&](double y, uint32_t length) {
        return (int)length < least ? y : y - lk_dry_penalty(&slot.config, length) * unit;
    });
}

/* Offsets are in units of `unit`. The table is left as it is. */
NOINLINE void penalise(lk_stage stage, double unit) {
    stage == LK_STAGE_penalties ? apply_penalties(unit) : apply_dry(unit);
}

NOINLINE void list_sparse() {
    lay_out_sparse();
    read_sparse();
    if (!thread()) row.has_sparse = true, row.exact_tops = row.exact_tops && !row.sparse_count;
    for (int which = 0; which < 2; which++) add_biases(bias_list(which));
    for (lk_order order = slot_adjusts() ? slot.early_order : 0; order; order >>= 4)
        penalise(lk_first_stage(order), row.unit);
    __syncthreads();
}

/* Adds the sparse tokens to this thread's entries, which the scan filled without them. */
NOINLINE void join_sparse() {
    const double scale = row.mass_scale;
    const Marks *marks = row.marks;
    Entry *table = row.table;
    FOR_OWN_ENTRIES(at) {
        const int count = sparse_count_of(marks[block_of(at)]);
        if (!count) continue;
        const double *y = row.sparse_y + row.starts[block_of(at)];
        const Entry dense = table[at];
        float top = dense.top;
#pragma unroll 4
        for (int i = 0; i < count; i++)
            top = max_or_nan(top, y[i] < INFINITY ? __double2float_ru(y[i]) : NAN);
        Sums sums;
        if (scale) {
            const double from = fmaxf(top, -FLT_MAX);
            const float exponent = (float)((dense.top - from) * scale);
            sums.mass = dense.mass * fast_exp2(exponent);
#pragma unroll 4
            for (int i = 0; i < count; i++) sums.add<false>((float)((y[i] - from) * scale));
        }
        table[at] = {top, wants_moments() ? MASS_UNKNOWN : sums.mass};
    }
}

/* After their y have changed, or bans have come. */
NOINLINE void scan_marked_again() {
    FOR_OWN_ENTRIES(at) {
        const Marks marks = row.marks[block_of(at)];
        const bool is_marked = sparse_count_of(marks) || ~(marks.allowed[0] & marks.allowed[1]);
        if (is_marked && row.table[at].top > -INFINITY) row.table[at].mass = MASS_UNKNOWN;
    }
    scan_again();
}
