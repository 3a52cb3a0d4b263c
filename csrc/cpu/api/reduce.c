/* The kernels that give one number a row. */
#include "cpu/batch.h"
#include "cpu/check.h"
#include "cpu/mass.h"

typedef struct reduction {
    double *values;
    const int64_t *targets;
    int64_t ignore_index;
} reduction;

static void mark(const lk_row *row, const void *arguments) {
    ((const reduction *)arguments)->values[row->index] = NAN;
}

static lk_status check_values(lk_call *call, const void *arguments) {
    if (lk_check_warm(call)) return LK_BAD_ARGUMENT;
    return lk_check_pointer(call, ((const reduction *)arguments)->values, "values");
}

static lk_status check_targets(lk_call *call, const void *arguments) {
    const reduction *job = arguments;
    if (lk_check_targets(call, job->targets, &job->ignore_index)) return LK_BAD_ARGUMENT;
    return check_values(call, arguments);
}

static lk_status logsumexp_row(lk_row *row, const void *arguments) {
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    double temperature = row->settings->temperature;
    ((const reduction *)arguments)->values[row->index] =
        row->best / temperature + log(lk_reported_total(row, temperature));
    return LK_OK;
}

static lk_status entropy_row(lk_row *row, const void *arguments) {
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    ((const reduction *)arguments)->values[row->index] =
        lk_entropy_of(lk_reported_mass(row, row->settings->temperature));
    return LK_OK;
}

static lk_status nll_row(lk_row *row, const void *arguments) {
    const reduction *job = arguments;
    int64_t target = job->targets[row->index];
    job->values[row->index] = 0;
    if (target == job->ignore_index) return LK_OK;
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    double temperature = row->settings->temperature, y = lk_row_y(row, (int32_t)target);
    job->values[row->index] =
        log(lk_reported_total(row, temperature)) - lk_log_weight(y, row->best, temperature);
    return LK_OK;
}

lk_status lk_logsumexp(lk_call *call, double *values) {
    static const lk_kernel kernel = {check_values, logsumexp_row, mark};
    return lk_run(call, &kernel, &(reduction){values, NULL, 0});
}

lk_status lk_entropy(lk_call *call, double *values) {
    static const lk_kernel kernel = {check_values, entropy_row, mark};
    return lk_run(call, &kernel, &(reduction){values, NULL, 0});
}

lk_status lk_nll(lk_call *call, const int64_t *targets, int64_t ignore_index, double *values) {
    static const lk_kernel kernel = {check_targets, nll_row, mark};
    return lk_run(call, &kernel, &(reduction){values, targets, ignore_index});
}
