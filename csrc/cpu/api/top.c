/* The kernels that give a row's best tokens. */
#include <inttypes.h>

#include "cpu/batch.h"
#include "cpu/check.h"
#include "cpu/mass.h"
#include "cpu/pool.h"

typedef struct leaders {
    int64_t k;
    int64_t *ids;
    double *values;
    bool as_logprobs;
} leaders;

static void fill(const lk_row *row, const leaders *out, int64_t from, double value) {
    for (int64_t i = row->index * out->k + from; i < (row->index + 1) * out->k; i++) {
        out->ids[i] = -1;
        if (out->values) out->values[i] = value;
    }
}

static void mark(const lk_row *row, const void *out) { fill(row, out, 0, NAN); }

static lk_status check(lk_call *call, const void *arguments) {
    const leaders *out = arguments;
    if (out->k < 0 || out->k > call->rows.width)
        return lk_refuse(call, -1, "k must be in [0, %" PRId64 "], got %" PRId64, call->rows.width,
                         out->k);
    if (out->as_logprobs && lk_check_warm(call)) return LK_BAD_ARGUMENT;
    return out->k ? lk_check_pointer(call, out->ids, "ids") : LK_OK;
}

static lk_status top_row(lk_row *row, const void *arguments) {
    const leaders *out = arguments;
    lk_status status = lk_row_read(row);
    if (status != LK_OK || !out->k) return status;
    double temperature = row->settings->temperature;
    double log_total = out->as_logprobs ? log(lk_reported_mass(row, temperature).total) : 0;
    lk_pool pool = lk_pool_of(row);
    lk_pool_top_k(&pool, (size_t)out->k);
    lk_pool_list(&pool);
    if (!pool.count) return LK_ROW_CHANGED;
    lk_rank_list(row, pool.count);
    int64_t count = (int64_t)pool.count < out->k ? (int64_t)pool.count : out->k;
    for (int64_t i = 0, at = row->index * out->k; i < count; i++, at++) {
        lk_token token = row->scratch.ranked[i];
        out->ids[at] = token.id;
        if (out->as_logprobs) token.y = lk_log_weight(token.y, row->best, temperature) - log_total;
        if (out->values) out->values[at] = token.y;
    }
    fill(row, out, count, -INFINITY);
    return LK_OK;
}

static const lk_kernel kernel = {check, top_row, mark};

lk_status lk_top_k(lk_call *call, int64_t k, int64_t *ids, double *values) {
    return lk_run(call, &kernel, &(leaders){k, ids, values, false});
}

lk_status lk_top_logprobs(lk_call *call, int64_t k, int64_t *ids, double *values) {
    return lk_run(call, &kernel, &(leaders){k, ids, values, true});
}
