/* One row's gradient, as contract/gradient.h defines it. */
#pragma once

#include "approximate.h"
#include "contract/gradient.h"
#include "load.h"

typedef uint16_t narrow_lanes __attribute__((vector_size(2 * LANES)));

/* Copies `count` items from column `first` on, unless they lie as a whole vector does. */
LK_INLINE const char *items_from(const lk_strided *row, int32_t first, int32_t count,
                                 char room[8 * LANES]) {
    const int64_t size = lk_item_size(row->dtype), stride = row->strides[2];
    const char *items = row->data + first * stride;
    if (count == LANES && stride == size) return items;
    memset(room, 0, 8 * LANES);
    for (int32_t i = 0; i < count; i++) memcpy(room + i * size, items + i * stride, (size_t)size);
    return room;
}

LK_INLINE vf floats_from(const lk_strided *row, int32_t first, int32_t count) {
    char room[8 * LANES];
    return row->data ? load_floats(row->dtype, items_from(row, first, count, room)) : v_splat(0);
}

static void doubles_from(const lk_strided *row, int32_t first, int32_t count, double x[LANES]) {
    char room[8 * LANES];
    if (row->data && row->dtype == LK_FLOAT64) {
        memcpy(x, items_from(row, first, count, room), 8 * LANES);
        return;
    }
    const vf narrow = floats_from(row, first, count);
    for (int i = 0; i < LANES; i++) x[i] = narrow[i];
}

/* To the nearest, and ties to even. */
LK_INLINE vu half_bits(lk_dtype dtype, vf v) {
    const vu bits = (vu)v, size = bits & 0x7fffffffu;
    if (dtype == LK_BFLOAT16)
        return (vu)v_select(v == v, (vf)(bits + 0x7fffu + (bits >> 16 & 1u)), v_splat(NAN)) >> 16;
    /* Adding 0.5 rounds to float16's subnormals, which then lie in the low bits. */
    const vf small = (vf)((vu)((vf)size + 0.5f) - 0x3f000000u);
    const vf normal = (vf)((size - 0x38000000u + 0xfffu + (size >> 13 & 1u)) >> 13);
    const vf beyond = (vf)(0x7c00u | ((vu)(v != v) & 0x200u));
    return (vu)v_select((vf)size < 0x1p-14f, small, v_select((vf)size < 0x1p16f, normal, beyond)) |
           (bits >> 16 & 0x8000u);
}

LK_INLINE void store_floats(lk_dtype dtype, char *items, int32_t count, vf v) {
    if (dtype == LK_FLOAT32) {
        memcpy(items, &v, 4 * (size_t)count);
        return;
    }
    const narrow_lanes halves = __builtin_convertvector(half_bits(dtype, v), narrow_lanes);
    memcpy(items, &halves, 2 * (size_t)count);
}

LK_INLINE vf log_probability(vf y, float scale, lk_float_scale by) {
    const vf found = v_fma(y - by.shift, v_splat(scale), v_splat(by.rest));
    return v_max(v_min(found, v_splat(0)), v_splat(-FLT_MAX));
}

LK_INLINE vf probability(vf log_p) {
    const vf exponent = log_p * (float)LK_LOG2E;
    return v_select(exponent > LEAST_EXPONENT, power_value(split_power(clamp_exponent(exponent))),
                    v_splat(0));
}

LK_INLINE vf gradient_at(const lk_float_terms *by, bool compares, bool sums, vf x, vf other,
                         const vf *offset, vf added) {
    vf slope = v_splat(by->scale), y = x, log_q = v_splat(0);
    if (by->cap > 0) {
        const vf share = softcap(x, 1, (float)(-2 * LK_LOG2E) / by->cap);
        y = v_select(x <= by->ban, v_splat(-INFINITY), share * by->cap);
        slope *= 1 - share * share;
    }
    if (offset) y = v_select(*offset == -INFINITY, *offset, y + *offset);
    const vf log_p = log_probability(y, by->scale, by->own), p = probability(log_p);
    if (compares) {
        log_q = log_probability(other, by->scale, by->other);
        added += by->of_q * probability(log_q);
    }
    const vf term = (by->of_p * p + added) + p * (log_p - log_q) * by->of_log;
    if (sums) return v_select((other == -INFINITY) & (y > -INFINITY), v_splat(INFINITY), term);
    return v_select(y == -INFINITY, v_splat(0), term * slope);
}

/* Whole vectors of a row that has nothing but its logits. */
LK_INLINE void write_plain_gradient(lk_dtype dtype, lk_float_terms by, const char *from, char *to,
                                    int32_t count) {
    const int64_t size = lk_item_size(dtype);
    if (by.cap == 0 && by.of_log == 0) {
        /* The softmax times a constant, into which the exponential of `rest` is folded. */
        const float factor = by.of_p * by.scale * expf(by.own.rest),
                    slope = by.scale * (float)LK_LOG2E;
        const vf deepest = v_splat(LEAST_EXPONENT / slope),
                 certain = v_splat(-by.own.rest / by.scale);
        const bool folds = fabsf(by.own.rest) < 0.25f && isfinite(factor);
        for (; folds && count; count -= LANES, from += LANES * size, to += LANES * size) {
            prefetch_line(from);
            const vf depth = v_min(load_floats(dtype, from) - by.own.shift, certain);
            const factors p = quick_factors(v_max(depth, deepest), slope);
            const vf scale = (vf)((vi)p.scale & (depth > deepest));
            store_floats(dtype, to, LANES, scale * (p.fraction * factor));
        }
    }
    for (int64_t at = 0; at < count * size; at += LANES * size) {
        prefetch_line(from + at);
        const vf x = load_floats(dtype, from + at);
        store_floats(dtype, to + at, LANES, gradient_at(&by, false, false, x, x, NULL, v_splat(0)));
    }
}

/* Up to a vector of tokens, in float64. Returns their sum. */
static double wide_gradient(const lk_gradient *row, const lk_terms *by, int32_t first,
                            int32_t count, vf target) {
    double x[LANES], other[LANES], offsets[LANES], added[LANES], sum = 0;
    doubles_from(&row->logits, first, count, x);
    doubles_from(&row->other, first, count, other);
    doubles_from(&row->offsets, first, count, offsets);
    doubles_from(&row->upstream, first, count, added);
    vf narrow = {0};
    for (int i = 0; i < count; i++) {
        added[i] -= target[i] > 0 ? by->of_target : 0;
        sum += x[i] = lk_gradient_at(row, by, x[i], other[i], offsets[i], added[i]);
        narrow[i] = lk_narrow(x[i]);
    }
    if (row->sums) return sum;
    char *to = row->out.data + first * row->out.strides[2];
    if (row->out.dtype == LK_FLOAT64)
        memcpy(to, x, 8 * (size_t)count);
    else
        store_floats(row->out.dtype, to, count, narrow);
    return 0;
}

static void gradient(const lk_gradient *job, int64_t index) {
    lk_gradient row = *job;
    lk_strided *arrays[] = {&row.logits, &row.other, &row.upstream, &row.offsets, &row.out};
    for (int i = 0; i < 5; i++) *arrays[i] = lk_strided_row(*arrays[i], index, job->inner);
    const lk_terms given = lk_terms_of_row(job, index), by = lk_checked_terms(given);
    const int32_t end = lk_columns_with_gradient(job, &given);
    const bool is_narrow = lk_suits_float32(job, &by);
    const lk_float_terms narrow = is_narrow ? lk_float_terms_of(job, &by) : (lk_float_terms){0};
    const lk_dtype dtype = row.logits.dtype;
    const int64_t size = lk_item_size(dtype);
    const double column = by.target - (double)job->first_id;
    const int32_t target = column >= 0 && column < end ? (int32_t)column : end;
    const bool is_plain = is_narrow && !row.other.data && !row.upstream.data && !row.offsets.data &&
                          !row.sums && row.logits.strides[2] == size;
    double sum = 0;
    for (int32_t first = 0, count; first < end; first += count) {
        count = ((first <= target ? target : end) - first) & -LANES;
        if (is_plain && count) {
            const char *from = row.logits.data + first * size;
            char *to = row.out.data + first * size;
            dtype == LK_FLOAT32    ? write_plain_gradient(LK_FLOAT32, narrow, from, to, count)
            : dtype == LK_BFLOAT16 ? write_plain_gradient(LK_BFLOAT16, narrow, from, to, count)
                                   : write_plain_gradient(dtype, narrow, from, to, count);
            continue;
        }
        count = end - first < LANES ? end - first : LANES;
        vf is_target = {0};
        if (target >= first && target < first + count) is_target[target - first] = 1;
        if (!is_narrow) {
            sum += wide_gradient(&row, &by, first, count, is_target);
            continue;
        }
        const vf offsets = floats_from(&row.offsets, first, count);
        const vf added = floats_from(&row.upstream, first, count) -
                         v_select(is_target > 0, v_splat((float)by.of_target), v_splat(0));
        vf found =
            gradient_at(&narrow, row.other.data, row.sums, floats_from(&row.logits, first, count),
                        floats_from(&row.other, first, count), &offsets, added);
        if (row.sums) {
            for (int i = count; i < LANES; i++) found[i] = 0;
            sum += d_sum(v_widen(found, 0) + v_widen(found, 1));
        } else if (count == LANES) { /* With a constant count, the copy is one store. */
            store_floats(dtype, row.out.data + first * size, LANES, found);
        } else {
            store_floats(dtype, row.out.data + first * size, count, found);
        }
    }
    if (row.sums)
        row.sums[index] = sum;
    else
        memset(row.out.data + end * size, 0, (size_t)((job->width - end) * size));
}
