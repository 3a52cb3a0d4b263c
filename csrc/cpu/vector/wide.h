/* Reported values in float64: for such rows, and for what float32 cannot follow. */
#pragma once

#include "approximate.h"
#include "load.h"

/* The y of a block's dense tokens, and -inf for the rest: where they lie, or else in `room`. */
static const char *wide_values(const lk_row *row, int32_t block, const lk_affine *by,
                               double room[LK_BLOCK]) {
    if (is_lone_float64(row) && can_sum_plainly(row, block) &&
        lk_row_dense_bits(row, block) == UINT64_MAX)
        return block_start(row, row->scratch.members, block, sizeof(double));
    dense_block(row, block, room);
    const double cap = row->cap;
    /* A low temperature would magnify the last bit, in which `best` and the vector tanh may differ.
     */
    if (cap > 1e-30 && cap < 1e30 && (by->is_identity || cap < 100 * by->temperature)) {
        UNROLL for (int i = 0; i < LK_BLOCK; i += WIDE_LANES)
            d_store(room + i, wide_softcap(d_load(room + i), cap, -2 / cap));
    } else if (cap > 0) {
        for (int i = 0; i < LK_BLOCK; i++) room[i] = lk_capped(room[i], cap);
    }
    return (const char *)room;
}

static lk_mass wide_mass(const lk_row *row, const lk_affine *by, float floor) {
    const scaling to_z = {by->best, 1, 1 / by->temperature};
    vd total = {0}, moment = {0};
    for (int32_t block = 0; block < row->blocks; block++) {
        if (row->scratch.maxima[block] < floor) continue;
        double room[LK_BLOCK];
        const char *y = wide_values(row, block, by, room);
        vd own_total = {0}, own_moment = {0};
        UNROLL for (int i = 0; i < LK_BLOCK; i += WIDE_LANES) {
            vd z = d_max(scaled_gap(to_z, d_load(y + 8 * i)), d_splat(LEAST_LOG_WEIGHT / 2));
            wide_power e = split_exp(z, 11);
            vd weight = d_fma(e.scale, e.rest, e.scale);
            own_total += weight;
            own_moment = d_fma(weight, z, own_moment);
        }
        total += own_total, moment -= own_moment;
    }
    return (lk_mass){.total = d_sum(total), .moment = d_sum(moment)};
}

static float wide_map(const lk_row *row, const lk_affine *by, lk_dtype dtype, void *out) {
    const scaling to_z = scaling_of(by->best, by->temperature);
    /* The vector tanh may pass `best` by a bit, but no log-probability is above 0. */
    const double shift = by->shift, ceiling = by->is_identity ? INFINITY : 0;
    vd top = d_splat(-INFINITY);
    vq nans = {0};
    for (int32_t first = row->begin & -LK_BLOCK; first < row->end; first += LK_BLOCK) {
        double room[LK_BLOCK];
        const char *y = wide_values(row, first / LK_BLOCK, by, room);
        bool direct = dtype == LK_FLOAT64 && is_whole(row, first / LK_BLOCK);
        double *to = direct ? (double *)out + (first - row->begin) : room;
        vd most = d_splat(-INFINITY);
        UNROLL for (int i = 0; i < LK_BLOCK; i += WIDE_LANES) {
            vd v = d_load(y + 8 * i);
            nans |= (vq)(v != v);
            most = d_max(most, v);
            vd z = scaled_gap(to_z, v);
            d_store(to + i, d_select(z > ceiling, d_splat(ceiling), z) + shift);
        }
        top = d_max(top, most);
        for (int32_t i = 0, id = first; !direct && i < LK_BLOCK; i++, id++)
            if (id >= row->begin && id < row->end) lk_put(dtype, out, id - row->begin, room[i]);
    }
    double greatest = -INFINITY;
    for (int lane = 0; lane < WIDE_LANES; lane++) {
        if (nans[lane]) return NAN;
        greatest = lk_greater(top[lane], greatest);
    }
    /* Only the kind of value matters to lk_row_validate: a finite y need not be a valid key. */
    return isfinite(greatest) ? 0 : (float)greatest;
}
