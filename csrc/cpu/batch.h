/* Running a request over the rows of a call, on the CPU's threads. */
#pragma once

#include "ops/ops.h"
#include "sampler/sampler.h"

size_t lk_cpu_scratch_size(const lk_rows *rows);
/* The request has passed its checks. */
lk_status lk_cpu_run(lk_call *call, const lk_request *request, lk_row_function *run_row);
