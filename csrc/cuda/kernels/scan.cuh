/* The one read of the row, which fills the table of its blocks.
 *
 * A mass is within 1.4e-6 of the truth, or 7e-6 under a softcap: each exponent carries three
 * roundings, and their weighted mean is at most ln 64. */
#pragma once

#include "visit.cuh"

/* The leader works out a block with this mass again, in float64. */
constexpr float MASS_UNKNOWN = -1;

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

DEVICE bool wants_moments() { return job.operation == LK_OP_ENTROPY; }

/* Any kind of row, in float64. */
NOINLINE void summarise_exactly(int block, Entry *table) {
    double y[PER_LANE], most = -INFINITY;
    bool bad = false;
    if (block >= 0) load_y(block, y);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        if (block < 0) y[i] = -INFINITY;
        bad |= !(y[i] < INFINITY);
        most = y[i] > most ? y[i] : most;
    }
    float top = warp_reduce<8>(bad ? NAN : __double2float_ru(most),
                               [](float a, float b) { return max_or_nan(a, b); });
    Sums sums;
    if (row.mass_temperature) {
        double scale = row.mass_scale, from = fmaxf(top, -FLT_MAX);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) sums.add<true>((float)((y[i] - from) * scale));
        sums = {octet_sum(sums.mass), octet_sum(sums.moment)};
    }
    if (block < 0 || lane() & 7) return;
    table[slot_of(block)] = {top, sums.mass};
    if (wants_moments()) ((float *)(table + job.slots))[slot_of(block)] = sums.moment;
}

struct Own {
    float x[PER_LANE];
};

/* tanh(a) - tanh(b) = 2 s (1 - s) expm1(d) / (s + (1 - s) exp(d)), where d = 2 (a - b) and
 * s = (1 - tanh(b)) / 2. Nothing in it cancels, so float32 keeps its relative precision. */
NOINLINE float4 summarise_capped(Own own, float top) {
    double cap = row.cap, temperature = row.mass_temperature;
    float ban = (float)lk_lowest_finite(job.source.dtype);
    if (top <= ban) return {-INFINITY, 0, 0, 0};
    double y = capped(top), s = (1 - y / cap) / 2;
    float rounded = __double2float_ru(y);
    if (!temperature) return {rounded, 0, 0, 0};
    double factor = 2 * s * (1 - s) * cap * LOG2E / temperature;
    if (!(fabsf(top) <= 4 * cap && cap > 1e-4 && cap < 1e4)) return {rounded, MASS_UNKNOWN, 0, 0};
    float slope = (float)(2 / cap), shift = (float)((y - rounded) * LOG2E / temperature);
    Sums sums;
#pragma unroll
    for (float x : own.x) {
        float d = (x - top) * slope;
        float share = expm1f(d) / fmaf((float)(1 - s), expf(d), (float)s);
        sums.add<true>(x <= ban ? -INFINITY : fmaf((float)factor, share, shift));
    }
    return {rounded, sums.mass, sums.moment, 0};
}

enum Summing { MAXIMA, MASSES, IN_GENERAL };

constexpr int RUN = 16; /* blocks that a warp loads at once */

/* A warp's share of a row: the `first` run, and then every `hop`-th. They count from the end, so
 * that the low ids, which are opened most, are the last into the cache. */
struct ScanWork {
    RowView view;
    Entry *table;
    uint32_t counter; /* of the bytes that the leader has got; 0 to store plainly */
    int first, hop;
    float scale;
};

DEVICE void prefetch_first_run(const ScanWork &work) {
    const RowView &view = work.view;
    int start = ((blocks_of(view.begin, view.end) - 1) & -RUN) - work.first * RUN;
    if (start >= 0) prefetch_own(view, origin_of(view.begin) + start * LK_BLOCK + 32 * lane());
}

template <Summing SUMMING> DEVICE Sums summarise_own(Own own, float scale, float &top) {
    top = own.x[0];
#pragma unroll
    for (int i = 1; i < PER_LANE; i++) top = max_or_nan(top, own.x[i]);
    top = warp_reduce<8>(top, [](float a, float b) { return max_or_nan(a, b); });
    Sums sums;
    if (SUMMING == IN_GENERAL && row.cap > 0) {
        float4 found = summarise_capped(own, top);
        top = found.x, sums = {found.y, found.z};
    } else if (SUMMING == MASSES || (SUMMING == IN_GENERAL && scale)) {
        float from = fmaxf(top, -FLT_MAX);
#pragma unroll
        for (float x : own.x) sums.add<SUMMING == IN_GENERAL>((x - from) * scale);
    }
    if (SUMMING != MAXIMA) sums.mass = octet_sum(sums.mass);
    if (SUMMING == IN_GENERAL && wants_moments()) sums.moment = octet_sum(sums.moment);
    return sums;
}

template <lk_dtype DTYPE, Summing SUMMING> DEVICE void scan_as(const ScanWork &work) {
    constexpr int DEPTH = RUN / 4;
    const RowView &view = work.view;
    const int blocks = blocks_of(view.begin, view.end);
    bool must_wait = work.counter;
#pragma unroll 1
    for (int start = ((blocks - 1) & -RUN) - work.first * RUN; start >= 0;
         start -= work.hop * RUN) {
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
        /* An octet's i-th lane stores its i-th block. */
        float top = 0;
        Sums sums;
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            bool masked = SUMMING == IN_GENERAL && row.masked;
            uint32_t allowed = masked ? allowed_own(first + i * LK_GROUP) : 255;
            Own own;
#pragma unroll
            for (int j = 0; j < PER_LANE; j++)
                own.x[j] = allowed >> j & 1 ? packets[i][j] : -INFINITY;
            float own_top;
            Sums own_sums = summarise_own<SUMMING>(own, work.scale, own_top);
            if ((lane() & 7) == i) top = own_top, sums = own_sums;
        }
        const int block = start + 4 * (lane() & 7) + (lane() >> 3);
        if ((lane() & 7) >= DEPTH || block >= blocks) continue;
        if (top == INFINITY) top = NAN;
        if (work.counter)
            send_to_leader(work.counter, slot_of(block), top, sums.mass);
        else
            work.table[slot_of(block)] = {top, sums.mass};
        if (SUMMING == IN_GENERAL && wants_moments())
            ((float *)(work.table + job.slots))[slot_of(block)] = sums.moment;
    }
    if (must_wait) cluster_wait();
}

template <Summing SUMMING> DEVICE void scan_summing(const ScanWork &work) {
    if (work.view.dtype == LK_FLOAT32)
        scan_as<LK_FLOAT32, SUMMING>(work);
    else if (work.view.dtype == LK_BFLOAT16)
        scan_as<LK_BFLOAT16, SUMMING>(work);
    else
        scan_as<LK_FLOAT16, SUMMING>(work);
}

/* It reads nothing of `job` and `row`. */
DEVICE void scan_bare(const ScanWork &work) {
    work.scale ? scan_summing<MASSES>(work) : scan_summing<MAXIMA>(work);
}

DEVICE ScanWork share_of(int block_rank, Entry *table) {
    return {row.view,
            table,
            0,
            warp() * job.cluster_size + block_rank,
            job.cluster_size * WARPS,
            row.plan.mass_scale};
}

NOINLINE void scan_in_general(int block_rank, Entry *table) {
    scan_summing<IN_GENERAL>(share_of(block_rank, table));
}

/* This thread block's share of any row. */
NOINLINE void scan(int block_rank, Entry *table) {
    if (row.bare && !wants_moments())
        scan_bare(share_of(block_rank, table));
    else if (row.single)
        scan_in_general(block_rank, table);
    else
        for (int block = block_rank * OCTETS + 4 * warp(); block < row.blocks;
             block += job.cluster_size * OCTETS)
            summarise_exactly(block + lane() / 8 < row.blocks ? block + lane() / 8 : -1, table);
}

/* The blocks that the scan could not settle, or all that still hold a token. */
NOINLINE void scan_again(bool all) {
    Entry *table = row.table;
    const float least_top = __double2float_ru(row.kept.y);
    FOR_OWN_SLOTS(slot) {
        if (table[slot].top < least_top) table[slot] = {-INFINITY, 0};
    }
    visit_blocks(
        [&](int slot) {
            return table[slot].mass < 0 || (all && table[slot].top > -INFINITY) ||
                   (row.has_sparse && sparse().bits[block_of(slot)]);
        },
        [&](int block) { summarise_exactly(block, table); });
    __syncthreads();
}
