/* Entry points for the Python package, which are not part of the C API. */
#pragma once

#include "contract/gradient.h"

#pragma GCC visibility push(default)

/* Each row's logsumexp, and from the same read its nll and entropy, unless those are NULL. An
 * ignored row gives 0 for all. */
lk_status lk_statistics(lk_call *call, const int64_t *targets, int64_t ignore_index,
                        double *logsumexps, double *nlls, double *entropies);

/* The call gives only the device. The caller has checked the arrays' shapes. */
lk_status lk_differentiate(lk_call *call, const lk_gradient *job);

/* Writes the stages that a sampler runs, in order, and returns how many. The first `*early` are
 * penalties, which act before any processor. */
int32_t lk_sampler_stages(const lk_sampler *sampler, lk_stage *stages, int32_t *early);

/* The log-probabilities that the first `count` stages of each row's sampler leave, on the CPU.
 * Mirostat or adaptive-p counts as one more stage. */
lk_status lk_log_softmax_after(lk_call *call, int32_t count, const lk_output *out);

#pragma GCC visibility pop
