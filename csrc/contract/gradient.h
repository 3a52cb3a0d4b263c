/* The derivative of every function of a softmax, with respect to one logit. */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "layout.h"
#include "rules.h"

/* A row's constants. With p its softmax, and q that of another row (q and log q are both 0 if
 * there is none), a token's term is
 *     of_p * p + of_log * p * (log p - log q) + of_q * q + upstream - of_target * [id == target],
 * and its gradient is that times the slope of y / temperature. */
typedef struct lk_terms {
    double temperature, softcap, vocab_size; /* 0 is off for the last two */
    double logsumexp, other_logsumexp, target, ignore_index;
    double of_p, of_log, of_q, of_target;
} lk_terms;

#define LK_TERM_COUNT ((int)(sizeof(lk_terms) / sizeof(double)))

/* One of those constants: `value` in all rows, or else a float64 for each, `stride` bytes apart. */
typedef struct lk_term {
    const char *data;
    int64_t stride;
    double value;
} lk_term;

/* [outer, inner, token], with strides in bytes. `data` is NULL if there is none. */
typedef struct lk_strided {
    char *data;
    int64_t strides[3];
    lk_dtype dtype;
} lk_strided;

typedef struct lk_gradient {
    lk_strided logits, upstream;
    lk_strided other;   /* A row that has it has no upstream, offsets, softcap or target. */
    lk_strided offsets; /* biases, and -inf for what is masked */
    lk_strided out;     /* of the logits' dtype, with contiguous tokens; it may be the logits */
    double *sums;       /* in place of `out`, the sum of each row's terms */
    lk_term terms[LK_TERM_COUNT];
    int64_t count, inner, width;
    int64_t first_id; /* of column 0 */
} lk_gradient;

LK_INLINE lk_strided lk_strided_row(lk_strided all, int64_t row, int64_t inner) {
    if (all.data) all.data += row / inner * all.strides[0] + row % inner * all.strides[1];
    return all;
}

/* An ignored row loses all its `of_` terms, and so is never read. */
LK_INLINE lk_terms lk_terms_of_row(const lk_gradient *job, int64_t row) {
    double values[LK_TERM_COUNT];
    for (int i = 0; i < LK_TERM_COUNT; i++) {
        const lk_term *term = &job->terms[i];
        values[i] = term->data ? *(const double *)(term->data + row * term->stride) : term->value;
    }
    lk_terms by;
    memcpy(&by, values, sizeof by);
    if (by.target == by.ignore_index) by.of_p = by.of_log = by.of_q = by.of_target = 0;
    return by;
}

/* The columns that must be read. The rest have no gradient. */
LK_INLINE int32_t lk_columns_with_gradient(const lk_gradient *job, const lk_terms *by) {
    if (!job->upstream.data && by->of_p == 0 && by->of_log == 0 && by->of_q == 0 &&
        by->of_target == 0)
        return 0;
    double left = by->vocab_size - (double)job->first_id, width = (double)job->width;
    return (int32_t)(by->vocab_size > 0 && left < width ? fmax(left, 0.0) : width);
}

/* A bad row's NaN must reach its gradient, which the limits on log p would prevent. */
LK_INLINE lk_terms lk_checked_terms(lk_terms by) {
    if (isnan(by.logsumexp) || isnan(by.other_logsumexp)) by.of_p = NAN;
    return by;
}

LK_INLINE double lk_log_probability(double y, double temperature, double logsumexp) {
    return fmax(fmin(y / temperature - logsumexp, 0.0), -DBL_MAX);
}

/* `added` is the upstream gradient, with the target's term. */
LK_INLINE double lk_gradient_at(const lk_gradient *job, const lk_terms *by, double x, double other,
                                double offset, double added) {
    double slope = 1 / by->temperature, y = x;
    if (by->softcap > 0) {
        double share = tanh(x / by->softcap);
        y = x <= lk_lowest_finite(job->logits.dtype) ? -INFINITY : by->softcap * share;
        slope *= 1 - share * share;
    }
    y = lk_biased(y, offset);
    double log_p = lk_log_probability(y, by->temperature, by->logsumexp), p = exp(log_p), log_q = 0;
    if (job->other.data) {
        log_q = lk_log_probability(other, by->temperature, by->other_logsumexp);
        added += by->of_q * exp(log_q);
    }
    double term = (by->of_p * p + added) + p * (log_p - log_q) * by->of_log;
    if (job->sums) return other == -INFINITY && y > -INFINITY ? INFINITY : term;
    return y == -INFINITY ? 0 : term * slope;
}

/* log p = (y - shift) * scale + rest, which loses nothing to a large logsumexp. */
typedef struct lk_float_scale {
    float shift, rest;
} lk_float_scale;

typedef struct lk_float_terms {
    float scale, cap, ban, of_p, of_log, of_q;
    lk_float_scale own, other;
} lk_float_terms;

LK_INLINE bool lk_suits_float32(const lk_gradient *job, const lk_terms *by) {
    return job->logits.dtype != LK_FLOAT64 && job->other.dtype != LK_FLOAT64 &&
           job->upstream.dtype != LK_FLOAT64 && by->temperature > 1e-4 && by->temperature < 1e4 &&
           (by->softcap == 0 || (by->softcap > 1e-4 && by->softcap < 1e4)) &&
           fabs(by->logsumexp) < 1e9 && fabs(by->other_logsumexp) < 1e9;
}

LK_INLINE lk_float_scale lk_float_scale_of(double logsumexp, double temperature) {
    lk_float_scale found = {(float)(logsumexp * temperature), 0};
    found.rest = (float)(found.shift / temperature - logsumexp);
    return found;
}

LK_INLINE lk_float_terms lk_float_terms_of(const lk_gradient *job, const lk_terms *by) {
    lk_float_terms found = {(float)(1 / by->temperature),
                            (float)by->softcap,
                            (float)lk_lowest_finite(job->logits.dtype),
                            (float)by->of_p,
                            (float)by->of_log,
                            (float)by->of_q,
                            lk_float_scale_of(by->logsumexp, by->temperature),
                            lk_float_scale_of(by->other_logsumexp, by->temperature)};
    return found;
}

/* Products with listed rows of a matrix, whose axes are the last two of an lk_strided. Either
 *     out[i, j] = factors[i] . matrix[ids[i, j]], for `count` rows of k ids, or with `starts`
 *     out[i] = the sum of factors[j] * matrix[ids[j]], for j from starts[i] to starts[i + 1]. */
typedef struct lk_listed {
    lk_strided matrix, factors, out;
    const int64_t *ids, *starts;
    int64_t count, k, features;
} lk_listed;
