/* The entry points behind the Python package's gradients. They are not part of the C API. */
#pragma once

#include "contract/gradient.h"

#pragma GCC visibility push(default)

/* Each row's logsumexp, and from the same read its nll and entropy, unless those are NULL. An
 * ignored row gives 0 for all. */
lk_status lk_statistics(lk_call *call, const int64_t *targets, int64_t ignore_index,
                        double *logsumexps, double *nlls, double *entropies);

/* The call gives only the device. The caller has checked the arrays' shapes. */
lk_status lk_differentiate(lk_call *call, const lk_gradient *job);

#pragma GCC visibility pop
