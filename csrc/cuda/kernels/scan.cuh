/* The one read of the row, which fills the table of its blocks.
 *
 * A mass is within 1.4e-6 of the truth, or 7e-6 under a softcap: each exponent carries three
 * roundings, and their weighted mean is at most ln 64. */
#pragma once

#include "visit.cuh"

constexpr double LOG2E = 1.4426950408889634;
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
        double scale = LOG2E / row.mass_temperature, from = fmaxf(top, -FLT_MAX);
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

template <lk_dtype DTYPE, Summing SUMMING> OUTLINED void scan_single(int member, Entry *table) {
    /* 128 bytes a thread are in flight. */
    constexpr int DEPTH = DTYPE == LK_FLOAT32 ? 4 : 8;
    const char *items = row.items;
    const int blocks = row.blocks, hop = job.team * OCTETS, origin = first_own_id(0);
    const int begin = row.packed ? row.begin : INT_MAX, end = row.end - 36;
    const float scale = SUMMING == MAXIMA ? 0 : (float)(LOG2E / row.mass_temperature);
#pragma unroll 1
    for (int start = member * OCTETS + 4 * warp(); start < blocks; start += DEPTH * hop) {
        Packet<DTYPE> packets[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            if (start + i * hop >= blocks) break;
            int first = origin + (start + i * hop + lane() / 8) * LK_BLOCK;
            if (first >= begin && first <= end)
                packets[i].load(items, first);
            else
                packets[i].gather(items, job.source.token_stride, first);
        }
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
            } else if (SUMMING == MASSES || (SUMMING == IN_GENERAL && row.mass_temperature)) {
                float from = fmaxf(top, -FLT_MAX);
#pragma unroll
                for (float x : own.x) sums.add<SUMMING == IN_GENERAL>((x - from) * scale);
            }
            if (SUMMING != MAXIMA) sums.mass = octet_sum(sums.mass);
            if (SUMMING == IN_GENERAL && wants_moments()) sums.moment = octet_sum(sums.moment);
            if (block >= blocks || lane() & 7) continue;
            table[slot_of(block)] = {top, sums.mass};
            if (SUMMING == IN_GENERAL && wants_moments())
                ((float *)(table + job.slots))[slot_of(block)] = sums.moment;
        }
    }
}

template <lk_dtype DTYPE> DEVICE void scan_as(int member, Entry *table) {
    if (!row.bare || wants_moments())
        scan_single<DTYPE, IN_GENERAL>(member, table);
    else if (row.mass_temperature)
        scan_single<DTYPE, MASSES>(member, table);
    else
        scan_single<DTYPE, MAXIMA>(member, table);
}

/* This member's share of the row. */
DEVICE void scan(int member, Entry *table) {
    if (!row.single) {
        for (int start = member * OCTETS + 4 * warp(); start < row.blocks;
             start += job.team * OCTETS)
            summarise_exactly(start + lane() / 8 < row.blocks ? start + lane() / 8 : -1, table);
    } else if (job.source.dtype == LK_FLOAT32) {
        scan_as<LK_FLOAT32>(member, table);
    } else if (job.source.dtype == LK_BFLOAT16) {
        scan_as<LK_BFLOAT16>(member, table);
    } else {
        scan_as<LK_FLOAT16>(member, table);
    }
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
