/* The operations that give a number a row, or its best tokens. */
#include "cpu/mass.h"
#include "cpu/report.h"
#include "ops.h"

lk_status lk_reduce_row(lk_row *row, const lk_request *request) {
    const lk_results *out = &request->results;
    const double temperature = row->settings->temperature;
    if (request->operation == LK_OP_NLL && request->targets[row->index] == request->ignore_index) {
        lk_fill_numbers(out, row->index, 0);
        return LK_OK;
    }
    double *entropies = request->operation == LK_OP_ENTROPY ? out->numbers : out->entropies;
    lk_status status = lk_row_read_for_mass(row, temperature, !entropies);
    if (status != LK_OK) return status;
    const lk_mass mass = entropies ? lk_reported_mass(row, temperature)
                                   : (lk_mass){.total = lk_reported_total(row, temperature)};
    const double log_total = log(mass.total);
    if (entropies) entropies[row->index] = lk_entropy_of(mass);
    if (out->logsumexps) out->logsumexps[row->index] = log_total + row->best / temperature;
    if (request->operation == LK_OP_ENTROPY) return LK_OK;
    /* logsumexp is the nll of a logit of 0. */
    double y = request->targets ? lk_row_y(row, (int32_t)request->targets[row->index]) : 0;
    out->numbers[row->index] = log_total - lk_log_weight(y, row->best, temperature);
    return LK_OK;
}

lk_status lk_top_row(lk_row *row, const lk_request *request) {
    bool as_logprobs = request->operation == LK_OP_TOP_LOGPROBS;
    lk_status status =
        lk_row_read_for_mass(row, as_logprobs ? row->settings->temperature : 0, true);
    if (status != LK_OK) return status;
    lk_candidates candidates = lk_candidates_of(row);
    if (as_logprobs) candidates.temperature = row->settings->temperature;
    double log_total = as_logprobs ? log(lk_reported_total(row, candidates.temperature)) : 0;
    lk_top_list list = lk_top_list_of(&request->results, row->index);
    return lk_write_top(&candidates, as_logprobs ? &log_total : NULL, list) ? LK_OK
                                                                            : LK_ROW_CHANGED;
}

lk_status lk_report_row(lk_row *row, const lk_request *request) {
    const lk_results *results = &request->results;
    lk_top_list list = lk_top_list_of(results, row->index);
    lk_report own = {.k = list.k, .ids = list.ids, .values = list.values};
    lk_report *report = request->reports ? lk_wanted_report(request, row->index) : &own;
    if (!report) return LK_OK;
    lk_status status = lk_row_read_for_mass(row, row->settings->temperature, true);
    if (status != LK_OK) return status;
    lk_candidates candidates = lk_candidates_of(row);
    candidates.temperature = row->settings->temperature;
    int32_t id = (int32_t)request->targets[row->index];
    if (!lk_write_report(&candidates, (lk_token){lk_row_y(row, id), id, 0}, report))
        return LK_ROW_CHANGED;
    if (request->reports) return LK_OK;
    results->numbers[row->index] = own.logprob;
    results->ranks[row->index] = own.rank;
    return LK_OK;
}
