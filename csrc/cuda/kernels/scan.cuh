/* The one read of the row, which fills the table of its blocks. It passes over sparse tokens.
 *
 * A mass is within 1.4e-6 of the truth, or 7e-6 under a softcap: each exponent carries three
 * roundings, or there nine, and their weighted mean is at most ln 64. */
#pragma once

#include "visit.cuh"

/* The leader works out a block with this mass again, in float64. No sum with it is positive. */
constexpr float MASS_UNKNOWN = -INFINITY;

struct Sums {
    float mass = 0, moment = 0;
    template <bool MOMENT> __device__ __forceinline__ void add(float exponent) {
        float weight = fast_exp2(exponent);
        mass += weight;
        if (MOMENT) moment = fmaf(weight, fmaxf(exponent, -200), moment);
    }
};

DEVICE float octet_sum(float value) {
    return warp_reduce<8>(value, [](float a, float b) { return a + b; });
}

DEVICE float octet_max(float value) {
    return warp_reduce<8>(value, [](float a, float b) { return max_or_nan(a, b); });
}

DEVICE float top_of(const Own &own) {
    float top = own.x[0];
#pragma unroll
    for (int i = 1; i < PER_LANE; i++) top = max_or_nan(top, own.x[i]);
    return octet_max(top);
}

DEVICE bool wants_moments() { return job.operation == LK_OP_ENTROPY || job.entropies; }
DEVICE float *moments_of(Entry *table) { return (float *)(table + job.entries); }
DEVICE Entry *raw_table_of(Entry *table) { return (Entry *)(moments_of(table) + job.entries); }

DEVICE bool reports_raw() {
    return job.reports_raw && slot.config.logprobs >= 0 && !slot.config.final_logprobs;
}

/* Any kind of row, in float64. */
DEVICE void summarise_exactly(int block, const double y[PER_LANE], Entry *table) {
    double most = -INFINITY;
    bool bad = false;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        bad |= !(y[i] < INFINITY);
        most = y[i] > most ? y[i] : most;
    }
    const float top = octet_max(bad ? NAN : __double2float_ru(most));
    Sums sums;
    if (row.mass_temperature) {
        double scale = row.mass_scale, from = fmaxf(top, -FLT_MAX);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) sums.add<true>((float)((y[i] - from) * scale));
        sums = {octet_sum(sums.mass), octet_sum(sums.moment)};
    }
    if (block < 0 || lane() & 7) return;
    table[entry_of(block)] = {top, sums.mass};
    if (wants_moments()) moments_of(table)[entry_of(block)] = sums.moment;
}

constexpr int RUN = 4 * DEPTH; /* blocks that a warp loads at once */

/* A warp's share of a row: the `first` run, and then every `hop`-th. They count from the end, so
 * that the low ids, which are opened most, are the last into the cache. */
struct ScanWork {
    RowView view;
    Entry *table;
    uint32_t counter; /* of the bytes that the leader has got; 0 to store plainly */
    int first, hop;
    float scale;

    __device__ __forceinline__ int first_start() const {
        return ((blocks_of(view.begin, view.end) - 1) & -RUN) - first * RUN;
    }
};

/* For a thread block that reads. */
DEVICE ScanWork share_of(const RowView &view, int block_rank, int cluster_size, int idle) {
    const int readers = cluster_size - idle;
    return {view, nullptr, 0, warp() * readers + block_rank - idle, readers * WARPS, 0};
}

DEVICE void prefetch_run(const ScanWork &work, int run) {
    const RowView &view = work.view;
    const int start = work.first_start() - run * work.hop * RUN;
    if (start >= 0) prefetch_own(view, origin_of(view.begin) + start * LK_BLOCK + 32 * lane());
}

/* An octet's i-th lane stores its i-th block. */
DEVICE int stored_block(int start) { return start + 4 * (lane() & 7) + (lane() >> 3); }

template <bool MOMENT> DEVICE Sums sums_of(const Own &own, float top, float scale) {
    const float from = fmaxf(top, -FLT_MAX);
    Sums sums;
#pragma unroll
    for (float x : own.x) sums.add<MOMENT>((x - from) * scale);
    return {octet_sum(sums.mass), MOMENT ? octet_sum(sums.moment) : 0};
}

template <lk_dtype DTYPE, bool MASSES> DEVICE void scan_as(const ScanWork &work) {
    const RowView &view = work.view;
    const int blocks = blocks_of(view.begin, view.end);
    bool must_wait = work.counter;
#pragma unroll 1
    for (int start = work.first_start(); start >= 0; start -= work.hop * RUN) {
        const int from = origin_of(view.begin) + start * LK_BLOCK;
        const int first = first_own_id(view.begin, start + (lane() >> 3));
        Packet<DTYPE> packets[DEPTH];
        if (view.packed && from >= view.begin && from + RUN * LK_BLOCK <= view.end) {
            const char *address = view.items + first * packets->SIZE;
#pragma unroll
            for (int i = 0; i < DEPTH; i++)
                packets[i].load_inner(address + i * LK_GROUP * packets->SIZE);
        } else if (view.packed && !((view.begin | view.end) & 3)) {
#pragma unroll
            for (int i = 0; i < DEPTH; i++) packets[i].load_fours(view, first + i * LK_GROUP);
        } else {
#pragma unroll
            for (int i = 0; i < DEPTH; i++) packets[i].load(view, first + i * LK_GROUP);
        }
        if (must_wait) cluster_wait(), must_wait = false; /* for the leader's counter to exist */
        Entry stored = {};
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            Own own;
#pragma unroll
            for (int j = 0; j < PER_LANE; j++) own.x[j] = packets[i][j];
            const float top = top_of(own);
            const float mass = MASSES ? sums_of<false>(own, top, work.scale).mass : 0;
            if ((lane() & 7) == i) stored = {top, mass};
        }
        const int block = stored_block(start);
        if ((lane() & 7) >= DEPTH || block >= blocks) continue;
        if (stored.top == INFINITY) stored.top = NAN;
        if (work.counter)
            send_to_leader(work.counter, entry_of(block), stored.top, stored.mass);
        else
            work.table[entry_of(block)] = stored;
    }
    if (must_wait) cluster_wait();
}

template <bool MASSES> DEVICE void scan_summing(const ScanWork &work) {
    if (work.view.dtype == LK_FLOAT32)
        scan_as<LK_FLOAT32, MASSES>(work);
    else if (work.view.dtype == LK_BFLOAT16)
        scan_as<LK_BFLOAT16, MASSES>(work);
    else
        scan_as<LK_FLOAT16, MASSES>(work);
}

/* It reads nothing of `job` and `row`. */
DEVICE void scan_bare(const ScanWork &work) {
    work.scale ? scan_summing<true>(work) : scan_summing<false>(work);
}

/* tanh(a) - tanh(b) = 2 s (1 - s) expm1(d) / (s + (1 - s) exp(d)), where d = 2 (a - b) and
 * s = (1 - tanh(b)) / 2. Nothing in it cancels, so float32 keeps its relative precision. Here b is
 * a block's top over the cap. */
struct CappedBlock {
    float s, rest, factor, shift;
};

/* 2^d - 1 for d <= 0, where `power` is 2^d. */
DEVICE float approx_exp2m1(float d, float power) {
    float series = fmaf(d, 1.14919952e-4f, 1.29163684e-3f);
    series = fmaf(d, fmaf(d, fmaf(d, series, 9.59703512e-3f), 5.54992296e-2f), 0.24022609f);
    return d > -1 ? d * fmaf(d, series, 0.693147182f) : power - 1;
}

template <bool MOMENT>
DEVICE Sums capped_sums_of(const Own &own, float top, CappedBlock block, float slope, float ban) {
    Sums sums;
#pragma unroll
    for (float x : own.x) {
        const float d = (x - top) * slope, power = fast_exp2(d);
        const float share =
            approx_exp2m1(d, power) * fast_reciprocal(fmaf(block.rest, power, block.s));
        sums.add<MOMENT>(x <= ban ? -INFINITY : fmaf(block.factor, share, block.shift));
    }
    return {octet_sum(sums.mass), MOMENT ? octet_sum(sums.moment) : 0};
}

/* What `scan_single` reads of the row's settings. */
struct Curve {
    double cap, inverse, scale; /* a cap of 0 is off; LOG2E over the temperature, or 0 */
    float ban;
};

/* The sums of the block that this lane stores. Turns its top into a y. */
template <bool MOMENT>
DEVICE Sums summarise_run(const Own own[DEPTH], const Curve &curve, float &stored_top) {
    const int stored = lane() & (DEPTH - 1);
    float tops[DEPTH];
    Sums found;
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        tops[i] = top_of(own[i]);
        if (i == 0 || i == stored) stored_top = tops[i];
    }
    if (stored_top == INFINITY) stored_top = NAN;
    if (curve.cap == 0) {
        if (curve.scale == 0) return found;
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            if (Sums sums = sums_of<MOMENT>(own[i], tops[i], (float)curve.scale); i == stored)
                found = sums;
        return found;
    }
    const double y = lk_capped(stored_top, curve.cap), s = 0.5 - 0.5 * y * curve.inverse;
    const bool is_banned = stored_top <= curve.ban;
    const bool is_precise = stored_top <= 4 * curve.cap && is_moderate_cap(curve.cap);
    stored_top = is_banned ? -INFINITY : __double2float_ru(y);
    if (curve.scale == 0) return found;
    const CappedBlock mine = {(float)s, (float)(1 - s),
                              (float)(2 * s * (1 - s) * curve.cap * curve.scale),
                              (float)((y - stored_top) * curve.scale)};
    const float slope = (float)(2 * LOG2E * curve.inverse);
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        auto of_block = [&](float value) { return __shfl_sync(ALL, value, (lane() & 24) | i); };
        const CappedBlock block = {of_block(mine.s), of_block(mine.rest), of_block(mine.factor),
                                   of_block(mine.shift)};
        if (Sums sums = capped_sums_of<MOMENT>(own[i], tops[i], block, slope, curve.ban);
            i == stored)
            found = sums;
    }
    return is_banned || is_precise ? found : Sums{MASS_UNKNOWN, 0};
}

/* A single source with marks, a softcap or moments. A second table, for a report on the model's own
 * distribution, is filled from the same loads. `also` gets each run's dense tokens. */
template <bool MOMENT, class Also> DEVICE void scan_single(ScanWork work, Also also) {
    const int blocks = row.blocks;
    const Marks *marks = row.marked ? row.marks : nullptr;
    Entry *raw_table = reports_raw() ? raw_table_of(work.table) : nullptr;
    const double cap = row.cap, scale = row.mass_scale;
    Curve curve = {cap, cap > 0 ? 1 / cap : 0, 0, (float)lk_lowest_finite(work.view.dtype)};
#pragma unroll 1
    for (int start = work.first_start(), run = 0; start >= 0; start -= work.hop * RUN, run++) {
        int firsts[DEPTH];
        Own own[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            firsts[i] = first_own_id(work.view.begin, start + (lane() >> 3) + 4 * i);
        load_blocks(work.view, firsts, own);
        prefetch_run(work, run + 2);
#pragma unroll 1
        for (bool is_raw = raw_table;; is_raw = false) {
            if (marks && !is_raw) {
#pragma unroll
                for (int i = 0; i < DEPTH; i++)
                    hide_marked(Marks(marks[min(start + (lane() >> 3) + 4 * i, blocks - 1)]),
                                own[i].x);
            }
            curve.scale = is_raw ? LOG2E : scale;
            float top;
            const Sums sums = summarise_run<MOMENT>(own, curve, top);
            if (const int block = stored_block(start); (lane() & 7) < DEPTH && block < blocks) {
                (is_raw ? raw_table : work.table)[entry_of(block)] = {top, sums.mass};
                if (MOMENT) moments_of(work.table)[entry_of(block)] = sums.moment;
            }
            if (!is_raw) break;
        }
        also(own);
    }
}

NOINLINE void scan_exactly(ScanWork work) {
    for (int start = 4 * work.first; start < row.blocks; start += 4 * work.hop) {
        const int block = start + lane() / 8 < row.blocks ? start + lane() / 8 : -1;
        double y[PER_LANE];
#pragma unroll
        for (double &each : y) each = -INFINITY;
        if (block >= 0) load_y(block, false, y);
        summarise_exactly(block, y, work.table);
    }
}

NOINLINE void scan_bare_row(ScanWork work) { scan_bare(work); }
NOINLINE void scan_with_moments(ScanWork work) {
    scan_single<true>(work, [](const Own *) {});
}

/* Each thread takes its sums from the greatest x that it has seen so far. */
NOINLINE void scan_with_sums(ScanWork work) {
    const double scale = scale_of_sums();
    RowSums sums = {-FLT_MAX, 0, 0, 0};
    float top = -FLT_MAX;
    scan_single<false>(work, [&](const Own *own) {
        int count = 0;
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            count += count_finite(own[i].x);
#pragma unroll
            for (float x : own[i].x) top = fmaxf(top, x);
        }
        sums = raised(sums, top, scale);
        sums.count += count;
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            scale ? add_weights(own[i].x, top, scale, sums.first, sums.second)
                  : add_depths(own[i].x, top, sums.first, sums.second);
    });
    sums = block_total(raised(sums, lk_key_from_order(-block_min(-lk_key_order(top))), scale));
    RowSums *all =
        job.cluster_size > 1 ? (RowSums *)in_leader((char *)sums_by_reader) : sums_by_reader;
    if (!thread()) all[work.first] = sums; /* The first warp's first run is the reader's number. */
}

/* This thread block's share of any row. */
DEVICE void scan(ScanWork work, Entry *table) {
    work.table = table, work.scale = row.plan.mass_scale;
    if (!row.single)
        scan_exactly(work);
    else if (wants_moments())
        scan_with_moments(work);
    else if (row.sums_temperature)
        scan_with_sums(work);
    else if (row.bare && !reports_raw())
        scan_bare_row(work);
    else
        scan_single<false>(work, [](const Own *) {});
}

/* Works out the blocks whose mass is unknown. */
NOINLINE void scan_again() {
    Entry *table = row.table;
    visit_blocks(NAN, true,
                 [&](int block, const double *y) { summarise_exactly(block, y, table); });
    __syncthreads();
}

/* Bans the tokens for which `drops(token)` holds, in the blocks that reach `floor`. */
template <class Drops> DEVICE void drop_tokens(double floor, Drops drops) {
    __syncthreads(); /* Other warps may still be reading the marks. */
    visit_blocks(top_reaching(floor), true, [&](int block, double *y) {
        uint32_t dropped = 0;
#pragma unroll 1
        for (int i = 0; i < PER_LANE; i++)
            if (y[i] > -INFINITY && drops(Token{y[i], own_id(first_own_id(block), i), 0}))
                y[i] = -INFINITY, dropped |= 1u << i;
        const int shift = 4 * (lane() & 7);
        const uint2 bits =
            warp_reduce<8>(uint2{(dropped & 15) << shift, dropped >> 4 << shift},
                           [](uint2 a, uint2 b) { return uint2{a.x | b.x, a.y | b.y}; });
        __syncwarp();
        if (block >= 0 && !(lane() & 7))
            row.marks[block].allowed[0] &= ~bits.x, row.marks[block].allowed[1] &= ~bits.y;
        summarise_exactly(block, y, row.table);
    });
    __syncthreads();
    if (!row.sparse.count) return;
    const Marker marker;
    FOR_SHARE(place, 0, row.sparse.count) {
        if (!marker.allows(row.sparse.ids[place])) row.sparse.y[place] = -INFINITY;
    }
    __syncthreads();
}

/* Writes a bound into the marks, so that it still holds when the y change. */
NOINLINE void drop_after(Token last) {
    if (last.y == -INFINITY) return;
    const float least_top = __double2float_ru(last.y);
    __syncthreads();
    FOR_OWN_ENTRIES(at) {
        if (!(row.table[at].top < least_top)) continue;
        row.table[at] = {-INFINITY, 0};
        row.marks[block_of(at)].allowed[0] = row.marks[block_of(at)].allowed[1] = 0;
    }
    drop_tokens(last.y, [&](Token token) { return !is_within(token, last); });
}
