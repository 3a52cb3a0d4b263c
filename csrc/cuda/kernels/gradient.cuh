/* Gradients, as contract/gradient.h defines them. A thread block has a stretch of one row. */
#pragma once

#include "collectives.cuh"
#include "contract/gradient.h"
#include "packed.cuh"

/* The columns of a thread block that writes. */
constexpr int GRADIENT_STRETCH = LK_THREADS * PACKED_AT_ONCE * 40;

DEVICE float log_probability(float y, float scale, lk_float_scale by) {
    return fmaxf(fminf(fmaf(y - by.shift, scale, by.rest), 0), -FLT_MAX);
}

template <bool PLAIN>
DEVICE float gradient_at(const lk_gradient &given, const lk_float_terms &by, float x, float other,
                         float offset, float added) {
    float slope = by.scale, y = x, log_q = 0;
    if (by.cap > 0) {
        const float share = tanhf(x * fast_reciprocal(by.cap));
        y = x <= by.ban ? -INFINITY : by.cap * share;
        slope *= fmaf(-share, share, 1);
    }
    if (!PLAIN) y = offset == -INFINITY ? offset : y + offset;
    const float log_p = log_probability(y, by.scale, by.own), p = fast_exp2(log_p * (float)LOG2E);
    if (!PLAIN && given.other.data) {
        log_q = log_probability(other, by.scale, by.other);
        added += by.of_q * fast_exp2(log_q * (float)LOG2E);
    }
    const float term = fmaf(p * (log_p - log_q), by.of_log, by.of_p * p + added);
    if (!PLAIN && given.sums) return other == -INFINITY && y > -INFINITY ? INFINITY : term;
    return y == -INFINITY ? 0 : term * slope;
}

/* Whole packets of a row that has nothing but its logits. */
template <lk_dtype DTYPE>
DEVICE void write_plain_gradient(const lk_gradient &given, const lk_float_terms by,
                                 const uint4 *from, uint4 *to, int count, int target,
                                 float of_target) {
    constexpr int ITEMS = Packed<DTYPE>::ITEMS;
    for (int first = thread(); first < count; first += PACKED_AT_ONCE * LK_THREADS) {
        Packed<DTYPE> packets[PACKED_AT_ONCE];
#pragma unroll
        for (int i = 0; i < PACKED_AT_ONCE; i++)
            packets[i].bits = from[first + i * LK_THREADS < count ? first + i * LK_THREADS : first];
#pragma unroll
        for (int i = 0; i < PACKED_AT_ONCE; i++) {
            const int at = first + i * LK_THREADS, place = target - at * ITEMS;
            float x[ITEMS];
            packets[i].widen(x);
#pragma unroll
            for (int item = 0; item < ITEMS; item++)
                x[item] =
                    gradient_at<true>(given, by, x[item], 0, 0, item == place ? of_target : 0);
            if (at < count) to[at] = Packed<DTYPE>::of(x).bits;
        }
    }
}

template <class Real> DEVICE Real column_of(const lk_strided &all, int64_t start, int column) {
    return all.data ? item_at<Real>(all.data + start + column * all.strides[2], all.dtype) : 0;
}

DEVICE int64_t start_of(const lk_gradient &given, const lk_strided &all, int index) {
    return index / (int)given.inner * all.strides[0] + index % (int)given.inner * all.strides[1];
}

/* Any columns, one to a thread at a time. Returns the sum of this thread's. */
template <class Real>
NOINLINE double gradient_by_columns(const lk_gradient &given, int index, int first, int end,
                                    int target) {
    const lk_terms by = lk_checked_terms(given.terms[index]);
    const lk_float_terms narrow =
        sizeof(Real) == 4 ? lk_float_terms_of(&given, &by) : lk_float_terms{};
    const int64_t starts[] = {
        start_of(given, given.logits, index), start_of(given, given.other, index),
        start_of(given, given.offsets, index), start_of(given, given.upstream, index),
        start_of(given, given.out, index)};
    double sum = 0;
#pragma unroll 2
    for (int column = first + thread(); column < end; column += LK_THREADS) {
        const Real x = column_of<Real>(given.logits, starts[0], column),
                   other = column_of<Real>(given.other, starts[1], column),
                   offset = column_of<Real>(given.offsets, starts[2], column),
                   added = column_of<Real>(given.upstream, starts[3], column) +
                           (column == target ? (Real)by.of_target : 0);
        Real found;
        if constexpr (sizeof(Real) == 4)
            found = gradient_at<false>(given, narrow, x, other, offset, added);
        else
            found = lk_gradient_at(&given, &by, x, other, offset, added);
        const int64_t place = starts[4] + column * given.out.strides[2];
        if (given.sums)
            sum += found;
        else if (given.out.dtype == LK_FLOAT64)
            *(double *)(given.out.data + place) = found;
        else
            put_item(given.out.data + place, given.out.dtype, (float)found);
    }
    return sum;
}

LK_INLINE int stretches_of(const lk_gradient &given) {
    return given.sums ? 1 : (int)((given.width + GRADIENT_STRETCH - 1) / GRADIENT_STRETCH);
}

template <lk_dtype DTYPE>
__global__ void __launch_bounds__(LK_THREADS, 2)
    differentiate(const __grid_constant__ lk_gradient given) {
    const int stretches = stretches_of(given), index = (int)blockIdx.x / stretches;
    int first = (int)blockIdx.x % stretches * GRADIENT_STRETCH;
    const int last =
        given.sums ? (int)given.width : min(first + GRADIENT_STRETCH, (int)given.width);
    const int end = max(min(lk_columns_with_gradient(&given, &given.terms[index]), last), first);
    const lk_terms by = lk_checked_terms(given.terms[index]);
    const double column = by.target - (double)given.first_id;
    const int target = column >= 0 && column < end ? (int)column : -1;
    const int size = (int)lk_item_size(given.logits.dtype);
    const bool is_narrow = lk_suits_float32(&given, &by);
    if (!given.sums) {
        const char *from = given.logits.data + start_of(given, given.logits, index) + first * size;
        char *to = given.out.data + start_of(given, given.out, index);
        for (int at = end * size / 2 + thread(); at < last * size / 2; at += LK_THREADS)
            ((uint16_t *)to)[at] = 0;
        to += first * size;
        if (is_narrow && !given.other.data && !given.upstream.data && !given.offsets.data &&
            given.logits.strides[2] == size && ((uintptr_t)from | (uintptr_t)to) % 16 == 0) {
            const int count = (end - first) / Packed<DTYPE>::ITEMS;
            lk_float_terms narrow = lk_float_terms_of(&given, &by);
            auto write = [&] {
                write_plain_gradient<DTYPE>(given, narrow, (const uint4 *)from, (uint4 *)to, count,
                                            target - first, (float)by.of_target);
            };
            /* The second copy of the loop has no branch. */
            if (narrow.cap > 0)
                write();
            else
                narrow.cap = 0, write();
            first += count * Packed<DTYPE>::ITEMS;
        }
        if (first == end) return;
    }
    double sum = is_narrow ? gradient_by_columns<float>(given, index, first, end, target)
                           : gradient_by_columns<double>(given, index, first, end, target);
    if (!given.sums) return;
    reconverge();
    sum = block_sum(sum);
    if (!thread()) given.sums[index] = sum;
}
