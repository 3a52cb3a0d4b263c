/* The list of sparse tokens: their y after biases and penalties. Only the leader has it. */
#pragma once

#include "scan.cuh"

DEVICE int sparse_count_of(const Marks &marks) {
    return __popc(marks.sparse[0]) + __popc(marks.sparse[1]);
}

/* Gives each block its stretch of the list, which starts as zeros. */
DEVICE SparseList lay_out_sparse() {
    const Marks *marks = row.marks;
    const int blocks = row.blocks;
    int own = 0;
#pragma unroll 5
    FOR_SHARE(block, 0, blocks) own += sparse_count_of(marks[block]);
    const int through = inclusive_scan(own);
    if (lane() == 31) warp_results.whole[0][warp()] = through;
    __syncthreads();
    const int of_warp = lane() < WARPS ? warp_results.whole[0][lane()] : 0;
    const int count = __reduce_add_sync(ALL, of_warp);
    int place = __reduce_add_sync(ALL, lane() < warp() ? of_warp : 0) + through - own;
    int *starts = row.starts;
#pragma unroll 5
    FOR_SHARE(block, 0, blocks) {
        starts[block] = place;
        place += sparse_count_of(marks[block]);
    }
    double *y =
        (double *)part_of(count <= job.short_room ? job.short_sparse : job.long_sparse, row.index);
    const SparseList sparse = {y, (int *)(y + count), (uint32_t *)(y + count) + count, count};
#pragma unroll 1
    FOR_SHARE(i, 0, count) y[i] = 0, sparse.counts[i] = 0;
    __syncthreads();
    return sparse;
}

/* A count has these flags, and under them how often the token counts for two of the penalties. */
constexpr uint32_t SEEN = 1u << 31, LISTED = 1u << 30;

DEVICE uint32_t count_seen(uint32_t *count, bool counted) {
    return counted ? fetch_add(count, 1) : fetch_or(count, SEEN);
}

DEVICE double penalised(double y, uint32_t count, double unit) {
    if (!(count & ~LISTED) || y == -INFINITY) return y;
    return lk_penalised(y, lk_penalties_of(&slot.config), (int32_t)(count % LISTED), row.zero,
                        unit);
}

/* The thread that first counts a token enters its id. */
DEVICE void enter(const SparseList &sparse, const Marker &marker, int id) {
    if (!marker.has(id)) return;
    const int place = marker.place_of(id);
    if (!fetch_or(&sparse.counts[place], LISTED)) sparse.ids[place] = id;
}

/* `act(id, offset)` */
template <class Act> DEVICE void for_biased(Biases biases, const Marker &marker, Act act) {
#pragma unroll 1
    FOR_SHARE(i, 0, biases.count) {
        const lk_bias bias = biases.items[i];
        if (marker.has((int)bias.id) && bias.offset != -INFINITY)
            act((int)bias.id, bias.offset * row.unit);
    }
}

/* What `list_sparse` leaves out: DRY's tokens, and a second list of biases. */
NOINLINE void enter_others(SparseList sparse, bool has_two_lists) {
    const Marker marker;
    if (slot.has_dry) for_repeaters([&](int id) { enter(sparse, marker, id); });
    if (has_two_lists)
        for_biased(bias_list(1), marker, [&](int id, double) { enter(sparse, marker, id); });
}

NOINLINE void add_second_biases() {
    const Marker marker;
    for_biased(bias_list(1), marker,
               [&](int id, double offset) { row.sparse.y[marker.place_of(id)] += offset; });
    __syncthreads();
}

/* `y = penalised(y, count)`, after which the count is 0 again. */
template <class Penalised> DEVICE void apply_counts(Penalised penalised) {
    const SparseList sparse = row.sparse;
    __syncthreads();
    FOR_SHARE(place, 0, sparse.count) {
        sparse.y[place] = penalised(sparse.y[place], sparse.counts[place]);
        sparse.counts[place] = 0;
    }
    __syncthreads();
}

NOINLINE void apply_penalties(double unit) {
    const Marker marker;
    for_penalised([&](int id, bool counted) {
        if (marker.has(id)) count_seen(&row.sparse.counts[marker.place_of(id)], counted);
    });
    apply_counts([&](double y, uint32_t count) { return penalised(y, count, unit); });
}

NOINLINE void apply_dry(double unit) {
    const int longest = dry_longest(), start = window_start(slot.config.dry_window);
    const uint32_t least = (uint32_t)slot.config.dry_allowed_length;
    if ((uint32_t)longest < least) return;
    const Marker marker;
    for_repeats(start, [&](int place) {
        const int id = history_at(place + 1), most = min(longest, place + 1 - start);
        if (!marker.has(id) || set_has(slot.dry_exempt, id)) return;
        uint32_t *known = &row.sparse.counts[marker.place_of(id)];
        /* In a text that loops, the first repeats that are measured spare the others. */
        if ((int)fetch_max(known, 0) < most) fetch_max(known, (uint32_t)repeat_length(place, most));
    });
    apply_counts([&](double y, uint32_t length) {
        return length < least || y == -INFINITY ? y
                                                : y - lk_dry_penalty(&slot.config, length) * unit;
    });
}

/* Offsets are in units of `unit`. The table is left as it is. */
DEVICE void penalise(lk_stage stage, double unit) {
    stage == LK_STAGE_penalties ? apply_penalties(unit) : apply_dry(unit);
}

NOINLINE double unadjusted_y_at(int id) { return dense_y(x_at(id), id); }

/* For a row whose y are not its x. With these calls in the sweep below, CUDA 13.0 made code that
 * left a warp diverged at the next barrier, as synccheck showed. */
NOINLINE void add_unadjusted(SparseList sparse) {
    const Marker marker;
#pragma unroll 1
    FOR_SHARE(place, 0, sparse.count) {
        const int id = sparse.ids[place];
        if (marker.allows(id)) sparse.y[place] += unadjusted_y_at(id);
    }
    reconverge();
}

/* Mostly there is one list of biases, and the penalties come next. One sweep then does it all. */
DEVICE void list_sparse() {
    const SparseList sparse = lay_out_sparse();
    const Marker marker;
    const bool has_slot = row.slot, has_two_lists = job.bias_count && bias_list(1).count;
    if (has_slot && slot.has_penalties)
        for_penalised([&](int id, bool counted) {
            if (!marker.has(id)) return;
            const int place = marker.place_of(id);
            if (!count_seen(&sparse.counts[place], counted)) sparse.ids[place] = id;
        });
    for_biased(bias_list(!job.bias_count), marker, [&](int id, double offset) {
        enter(sparse, marker, id);
        sparse.y[marker.place_of(id)] = offset;
    });
    if (has_slot && (slot.has_dry || has_two_lists)) enter_others(sparse, has_two_lists);
    lk_order order = slot_adjusts() ? slot.early_order : 0;
    const bool penalises = !has_two_lists && order && lk_first_stage(order) == LK_STAGE_penalties;
    const RowView view = row.view;
    const bool plain = row.plain;
    const double unit = row.unit;
    __syncthreads();
    if (!plain) add_unadjusted(sparse);
#pragma unroll 1
    for (int first = thread(); first < sparse.count; first += 2 * LK_THREADS) {
        const int places[2] = {first,
                               first + LK_THREADS < sparse.count ? first + LK_THREADS : first};
        const int ids[2] = {sparse.ids[places[0]], sparse.ids[places[1]]};
        float x[2] = {};
        if (plain) gather_tokens<2>(view, ids, x);
#pragma unroll 1
        for (int i = 0; i <= (places[1] != first); i++) {
            const int place = i ? places[1] : first, id = i ? ids[1] : ids[0];
            const double y = (marker.allows(id) ? (i ? x[1] : x[0]) : -INFINITY) + sparse.y[place];
            sparse.y[place] = penalises ? penalised(y, sparse.counts[place], unit) : y;
            sparse.counts[place] = 0;
        }
    }
    if (!thread()) row.sparse = sparse;
    __syncthreads();
    if (has_two_lists) add_second_biases();
    for (order >>= 4 * penalises; order; order >>= 4) penalise(lk_first_stage(order), unit);
}

/* Adds the sparse tokens to this thread's entries, which the scan filled without them. */
NOINLINE void join_sparse() {
    const double scale = row.mass_scale;
    const Marks *marks = row.marks;
    Entry *table = row.table;
    FOR_OWN_ENTRIES(at) {
        const int count = sparse_count_of(marks[block_of(at)]);
        if (!count) continue;
        const double *y = row.sparse.y + row.starts[block_of(at)];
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
    __syncthreads();
    if (!thread()) row.exact_tops = false;
    __syncthreads();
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
