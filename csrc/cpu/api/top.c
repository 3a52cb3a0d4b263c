/* The kernels that give a row's best tokens. */
#include "cpu/batch.h"
#include "cpu/check.h"
#include "cpu/mass.h"
#include "cpu/report.h"

typedef struct leaders {
    int64_t k;
    int64_t *ids;
    double *values;
    bool as_logprobs;
} leaders;

static lk_report place_of(const leaders *out, int64_t row) {
    if (!out->k) return (lk_report){0};
    return (lk_report){.k = out->k,
                       .ids = out->ids + row * out->k,
                       .values = out->values ? out->values + row * out->k : NULL};
}

static void mark_leaders(const lk_row *row, const void *out) {
    lk_report place = place_of(out, row->index);
    lk_mark_report(&place);
}

static lk_status check_leaders(lk_call *call, const void *arguments) {
    const leaders *out = arguments;
    if (out->as_logprobs && lk_check_warm(call)) return LK_BAD_ARGUMENT;
    return lk_check_report(call, &(lk_report){.k = out->k, .ids = out->ids});
}

static lk_status top_row(lk_row *row, const void *arguments) {
    const leaders *out = arguments;
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_pool pool = lk_pool_of(row);
    lk_report place = place_of(out, row->index);
    double log_total = 0;
    if (out->as_logprobs) {
        pool.temperature = row->settings->temperature;
        log_total = log(lk_reported_total(row, pool.temperature));
    }
    return lk_write_top(&pool, out->as_logprobs ? &log_total : NULL, &place) ? LK_OK
                                                                             : LK_ROW_CHANGED;
}

static const lk_kernel top_kernel = {check_leaders, top_row, mark_leaders};

lk_status lk_top_k(lk_call *call, int64_t k, int64_t *ids, double *values) {
    return lk_run(call, &top_kernel, &(leaders){k, ids, values, false});
}

lk_status lk_top_logprobs(lk_call *call, int64_t k, int64_t *ids, double *values) {
    return lk_run(call, &top_kernel, &(leaders){k, ids, values, true});
}

typedef struct standings {
    const int64_t *targets;
    lk_report *reports;
} standings;

static void mark_standing(const lk_row *row, const void *out) {
    lk_mark_report(&((const standings *)out)->reports[row->index]);
}

static lk_status check_standings(lk_call *call, const void *arguments) {
    const standings *out = arguments;
    if (lk_check_warm(call) || lk_check_targets(call, out->targets, NULL) ||
        lk_check_pointer(call, out->reports, "reports"))
        return LK_BAD_ARGUMENT;
    for (int64_t row = 0; row < call->rows.count; row++)
        if (out->reports[row].k != -1 && lk_check_report(call, &out->reports[row]))
            return LK_BAD_ARGUMENT;
    return LK_OK;
}

static lk_status standing_row(lk_row *row, const void *arguments) {
    const standings *out = arguments;
    if (out->reports[row->index].k == -1) return LK_OK;
    lk_status status = lk_row_read(row);
    if (status != LK_OK) return status;
    lk_pool pool = lk_pool_of(row);
    pool.temperature = row->settings->temperature;
    int32_t id = (int32_t)out->targets[row->index];
    lk_token token = {lk_row_y(row, id), id, 0};
    return lk_write_report(&pool, token, &out->reports[row->index]) ? LK_OK : LK_ROW_CHANGED;
}

lk_status lk_report_tokens(lk_call *call, const int64_t *targets, lk_report *reports) {
    static const lk_kernel kernel = {check_standings, standing_row, mark_standing};
    return lk_run(call, &kernel, &(standings){targets, reports});
}
