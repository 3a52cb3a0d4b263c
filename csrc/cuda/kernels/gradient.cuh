/* Gradients, as contract/gradient.h defines them. A thread block has a stretch of one row. */
#pragma once

#include "collectives.cuh"
#include "packed.cuh"

/* The columns of a thread block that writes. */
constexpr int GRADIENT_STRETCH = LK_THREADS * PACKED_AT_ONCE * 40;

DEVICE float log_probability(float y, float scale, lk_float_scale by) {
    return fmaxf(fminf(fmaf(y - by.shift, scale, by.rest), 0), -FLT_MAX);
}

/* What a row has besides its logits. */
enum Extras { NO_EXTRAS, OTHER_ROW, OFFSETS_AND_UPSTREAM };

/* `second` is the other row's logit, or the offset. */
template <Extras EXTRAS>
DEVICE float gradient_at(const lk_gradient &given, const lk_float_terms &by, float x, float second,
                         float added) {
    float slope = by.scale, y = x, log_q = 0;
    if (by.cap > 0) {
        const float share = tanhf(x * fast_reciprocal(by.cap));
        y = x <= by.ban ? -INFINITY : by.cap * share;
        slope *= fmaf(-share, share, 1);
    }
    if (EXTRAS == OFFSETS_AND_UPSTREAM) y = second == -INFINITY ? second : y + second;
    const float log_p = log_probability(y, by.scale, by.own), p = fast_exp2(log_p * (float)LOG2E);
    if (EXTRAS == OTHER_ROW) {
        log_q = log_probability(second, by.scale, by.other);
        added += by.of_q * fast_exp2(log_q * (float)LOG2E);
    }
    const float term = fmaf(p * (log_p - log_q), by.of_log, by.of_p * p + added);
    if (EXTRAS == OTHER_ROW && given.sums)
        return second == -INFINITY && y > -INFINITY ? INFINITY : term;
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
                    gradient_at<NO_EXTRAS>(given, by, x[item], 0, item == place ? -of_target : 0);
            if (at < count) to[at] = Packed<DTYPE>::of(x).bits;
        }
    }
}

DEVICE int64_t start_of(const lk_gradient &given, const lk_strided &all, int index) {
    return index / (int)given.inner * all.strides[0] + index % (int)given.inner * all.strides[1];
}

struct Stretch {
    int index, first, end, target;
};

/* Any columns, eight to a thread at a time. Returns the sum of this thread's. */
template <Extras EXTRAS>
DEVICE double gradient_by_eights(const lk_gradient &given, const lk_float_terms by, Stretch own,
                                 float of_target) {
    const lk_strided &seconds = EXTRAS == OTHER_ROW ? given.other : given.offsets;
    const int64_t starts[] = {
        start_of(given, given.logits, own.index), start_of(given, seconds, own.index),
        start_of(given, given.upstream, own.index), start_of(given, given.out, own.index)};
    double sum = 0;
#pragma unroll 1
    for (int column = own.first + 8 * thread(); column < own.end; column += 8 * LK_THREADS) {
        const Eight logits(given.logits, starts[0], column, own.end),
            others(seconds, starts[1], column, own.end);
        float x[8], second[8], added[8] = {}, part = 0;
        if (EXTRAS != OTHER_ROW) Eight(given.upstream, starts[2], column, own.end).widen(added);
        logits.widen(x), others.widen(second);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (EXTRAS != OTHER_ROW && column + i == own.target) added[i] -= of_target;
            x[i] = gradient_at<EXTRAS>(given, by, x[i], second[i], added[i]);
            if (column + i < own.end) part += x[i];
        }
        if (EXTRAS == OTHER_ROW && given.sums)
            sum += part;
        else
            Eight::store(given.out, starts[3], column, own.end, x);
    }
    return sum;
}

/* The same in float64, one to a thread at a time. */
NOINLINE double wide_gradient(const lk_gradient &given, Stretch own) {
    const lk_terms by = lk_checked_terms(lk_terms_of_row(&given, own.index));
    auto place = [&](const lk_strided &all, int column) {
        return all.data + start_of(given, all, own.index) + column * all.strides[2];
    };
    double sum = 0;
    for (int column = own.first + thread(); column < own.end; column += LK_THREADS) {
        auto read = [&](const lk_strided &all) {
            return all.data ? item_at<double>(place(all, column), all.dtype) : 0;
        };
        const double added = read(given.upstream) - (column == own.target ? by.of_target : 0);
        const double found = lk_gradient_at(&given, &by, read(given.logits), read(given.other),
                                            read(given.offsets), added);
        if (given.sums)
            sum += found;
        else if (given.out.dtype == LK_FLOAT64)
            *(double *)place(given.out, column) = found;
        else
            put_item(place(given.out, column), given.out.dtype, (float)found);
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
    const lk_terms terms = lk_terms_of_row(&given, index), by = lk_checked_terms(terms);
    const int end = max(min(lk_columns_with_gradient(&given, &terms), last), first);
    const double column = by.target - (double)given.first_id;
    const int target = column >= 0 && column < end ? (int)column : -1;
    const int size = (int)lk_item_size(given.logits.dtype);
    const bool is_narrow = lk_suits_float32(&given, &by);
    lk_float_terms narrow = lk_float_terms_of(&given, &by);
    if (!given.sums) {
        const char *from = given.logits.data + start_of(given, given.logits, index) + first * size;
        char *to = given.out.data + start_of(given, given.out, index);
        for (int at = end * size / 2 + thread(); at < last * size / 2; at += LK_THREADS)
            ((uint16_t *)to)[at] = 0;
        to += first * size;
        if (is_narrow && !given.other.data && !given.upstream.data && !given.offsets.data &&
            given.logits.strides[2] == size && ((uintptr_t)from | (uintptr_t)to) % 16 == 0) {
            const int count = (end - first) / Packed<DTYPE>::ITEMS;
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
    const Stretch own = {index, first, end, target};
    double sum = 0;
    if (!is_narrow)
        sum = wide_gradient(given, own);
    else if (given.other.data) /* A divergence has no softcap. */
        narrow.cap = 0, sum = gradient_by_eights<OTHER_ROW>(given, narrow, own, 0);
    else
        gradient_by_eights<OFFSETS_AND_UPSTREAM>(given, narrow, own, (float)by.of_target);
    if (!given.sums) return;
    reconverge();
    sum = block_sum(sum);
    if (!thread()) given.sums[index] = sum;
}
