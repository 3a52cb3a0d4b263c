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
        float weight = quick_exp2(exponent);
        mass += weight;
        if (MOMENT) moment = fmaf(weight, fmaxf(exponent, -200), moment);
    }
};

DEVICE float octet_sum(float value) {
    return across<8>(value, [](float a, float b) { return a + b; });
}

DEVICE bool wants_moments() { return job.operation == LK_OP_ENTROPY; }

/* Any kind of row, in float64. */
OUTLINED void summarise_exactly(int block, Entry *table) {
    double y[OWN], most = -INFINITY;
    bool bad = false;
    if (block >= 0) load_y(block, y);
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        if (block < 0) y[i] = -INFINITY;
        bad |= !(y[i] < INFINITY);
        most = y[i] > most ? y[i] : most;
    }
    float top = across<8>(bad ? NAN : __double2float_ru(most),
                          [](float a, float b) { return max_or_nan(a, b); });
    Sums sums;
    if (row.mass_temperature) {
        double scale = row.mass_scale, from = fmaxf(top, -FLT_MAX);
#pragma unroll
        for (int i = 0; i < OWN; i++) sums.add<true>((float)((y[i] - from) * scale));
        sums = {octet_sum(sums.mass), octet_sum(sums.moment)};
    }
    if (block < 0 || lane() & 7) return;
    table[slot_of(block)] = {top, sums.mass};
    if (wants_moments()) ((float *)(table + job.slots))[slot_of(block)] = sums.moment;
}

struct Own {
    float x[OWN];
};

/* tanh(a) - tanh(b) = 2 s (1 - s) expm1(d) / (s + (1 - s) exp(d)), where d = 2 (a - b) and
 * s = (1 - tanh(b)) / 2. Nothing in it cancels, so float32 keeps its relative precision. */
OUTLINED float4 summarise_capped(Own own, float top) {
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

/* A warp's share of a row with one source. */
struct Sweep {
    const char *items;
    int64_t stride;
    Entry *table;
    uint32_t counter; /* the leader's count of the bytes that have come; 0 to store plainly */
    int begin, end;
    int start, hop; /* in blocks */
    float scale;
    bool packed;
};

template <lk_dtype DTYPE, Summing SUMMING> OUTLINED void sweep_as(Sweep sweep) {
    /* 128 bytes a thread are in flight, where the registers allow. */
    constexpr int DEPTH = (DTYPE == LK_FLOAT32 ? 4 : 8) / (SUMMING == IN_GENERAL ? 2 : 1);
    const int hop = sweep.hop, origin = sweep.begin & -LK_BLOCK;
    const int blocks = (sweep.end - origin + LK_BLOCK - 1) / LK_BLOCK;
    const int own_origin = origin + lane() / 8 * LK_BLOCK + 4 * (lane() & 7);
    bool must_wait = sweep.counter;
#pragma unroll 1
    for (int start = sweep.start; start < blocks; start += DEPTH * hop) {
        Packet<DTYPE> packets[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            if (start + i * hop >= blocks) break;
            int first = own_origin + (start + i * hop) * LK_BLOCK;
            if (sweep.packed && first >= sweep.begin && first + 36 <= sweep.end)
                packets[i].load(sweep.items, first);
            else
                packets[i].gather(sweep.items, sweep.stride, first, sweep.begin, sweep.end);
        }
        if (must_wait) team_waits(), must_wait = false; /* for the leader's counter to exist */
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            if (start + i * hop >= blocks) break;
            int block = start + i * hop + lane() / 8;
            uint32_t allowed = 255;
            if (SUMMING == IN_GENERAL && row.masked) allowed = allowed_own(first_own_id(block));
            Own own;
#pragma unroll
            for (int j = 0; j < OWN; j++) own.x[j] = allowed >> j & 1 ? packets[i][j] : -INFINITY;
            float top = own.x[0];
#pragma unroll
            for (int j = 1; j < OWN; j++) top = max_or_nan(top, own.x[j]);
            top = across<8>(top, [](float a, float b) { return max_or_nan(a, b); });
            if (top == INFINITY) top = NAN;
            Sums sums;
            if (SUMMING == IN_GENERAL && row.cap > 0) {
                float4 found = summarise_capped(own, top);
                top = found.x, sums = {found.y, found.z};
            } else if (SUMMING == MASSES || (SUMMING == IN_GENERAL && sweep.scale)) {
                float from = fmaxf(top, -FLT_MAX);
#pragma unroll
                for (float x : own.x) sums.add<SUMMING == IN_GENERAL>((x - from) * sweep.scale);
            }
            if (SUMMING != MAXIMA) sums.mass = octet_sum(sums.mass);
            if (SUMMING == IN_GENERAL && wants_moments()) sums.moment = octet_sum(sums.moment);
            if (block >= blocks || lane() & 7) continue;
            if (SUMMING != IN_GENERAL && sweep.counter)
                send_to_leader(sweep.counter, slot_of(block), top, sums.mass);
            else
                sweep.table[slot_of(block)] = {top, sums.mass};
            if (SUMMING == IN_GENERAL && wants_moments())
                ((float *)(sweep.table + job.slots))[slot_of(block)] = sums.moment;
        }
    }
    if (must_wait) team_waits();
}

template <Summing SUMMING> DEVICE void sweep_summing(lk_dtype dtype, const Sweep &sweep) {
    if (dtype == LK_FLOAT32)
        sweep_as<LK_FLOAT32, SUMMING>(sweep);
    else if (dtype == LK_BFLOAT16)
        sweep_as<LK_BFLOAT16, SUMMING>(sweep);
    else
        sweep_as<LK_FLOAT16, SUMMING>(sweep);
}

/* It reads nothing of `job` and `row`. */
DEVICE void sweep_bare(lk_dtype dtype, const Sweep &sweep) {
    sweep.scale ? sweep_summing<MASSES>(dtype, sweep) : sweep_summing<MAXIMA>(dtype, sweep);
}

/* This member's share of any row. */
OUTLINED void scan(int member, Entry *table) {
    const int start = member * OCTETS + 4 * warp(), hop = job.team * OCTETS;
    const Sweep sweep = {
        row.items, job.source.token_stride, table,     0, row.begin, row.end, start,
        hop,       (float)row.mass_scale,   row.packed};
    if (row.bare && !wants_moments())
        sweep_bare(job.source.dtype, sweep);
    else if (row.single)
        sweep_summing<IN_GENERAL>(job.source.dtype, sweep);
    else
        for (int block = start; block < row.blocks; block += hop)
            summarise_exactly(block + lane() / 8 < row.blocks ? block + lane() / 8 : -1, table);
}

/* The blocks that the scan could not settle, or all that still hold a token. */
OUTLINED void scan_again(bool all) {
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
