/* The entry points that read logits. Each checks its request, and runs it on the rows' device. */
#include "check.h"
#include "common/backend.h"
#include "common/float_mode.h"
#include "cpu/batch.h"
#include "cpu/gradient.h"
#include "private.h"
#include "sampler/sampler.h"

static lk_status dispatch(lk_call *call, lk_row_function *run_row, const lk_request *request) {
    if (!call || call->size != sizeof *call) return LK_BAD_ARGUMENT;
    call->error_row = -1;
    call->error[0] = '\0';
    lk_float_mode mode = lk_enter_float_mode();
    lk_status status = lk_check_request(call, request);
    if (status == LK_OK)
        status = call->rows.device == LK_CPU ? lk_cpu_run(call, request, run_row)
                                             : call->launch->backend->run(call, request);
    lk_leave_float_mode(mode);
    return status;
}

/* The operation tells CUDA what to launch, and the row function is the CPU's. */
#define RUN(op, run_row, ...)                                                                      \
    dispatch(call, run_row, &(lk_request){.operation = LK_OP_##op, __VA_ARGS__})

size_t lk_scratch_size(const lk_rows *rows) {
    return rows && lk_shape_is_valid(rows) && rows->device != LK_CUDA ? lk_cpu_scratch_size(rows)
                                                                      : 0;
}

lk_status lk_sample(lk_call *call, const lk_draw *draws, int64_t *tokens) {
    return RUN(SAMPLE, lk_sample_row, .draws = draws, .results.tokens = tokens);
}

lk_status lk_argmax(lk_call *call, int64_t *tokens) {
    return RUN(ARGMAX, lk_argmax_row, .results.tokens = tokens);
}

lk_status lk_top_tokens(lk_call *call, int64_t k, int32_t as_logprobs, int64_t *ids, void *values,
                        lk_dtype dtype) {
    lk_results top = {.k = k, .top_ids = ids, .top_values = values, .top_dtype = dtype};
    return as_logprobs ? RUN(TOP_LOGPROBS, lk_top_row, .results = top)
                       : RUN(TOP_K, lk_top_row, .results = top);
}

lk_status lk_top_k(lk_call *call, int64_t k, int64_t *ids, double *values) {
    return lk_top_tokens(call, k, false, ids, values, LK_FLOAT64);
}

lk_status lk_top_logprobs(lk_call *call, int64_t k, int64_t *ids, double *values) {
    return lk_top_tokens(call, k, true, ids, values, LK_FLOAT64);
}

lk_status lk_logsumexp(lk_call *call, double *values) {
    return RUN(LOGSUMEXP, lk_reduce_row, .results.numbers = values);
}

lk_status lk_entropy(lk_call *call, double *values) {
    return RUN(ENTROPY, lk_reduce_row, .results.numbers = values);
}

lk_status lk_nll(lk_call *call, const int64_t *targets, int64_t ignore_index, double *values) {
    return RUN(NLL, lk_reduce_row, .targets = targets, .ignore_index = ignore_index,
               .results.numbers = values);
}

lk_status lk_statistics(lk_call *call, const int64_t *targets, int64_t ignore_index,
                        double *logsumexps, double *nlls, double *entropies) {
    if (nlls)
        return RUN(NLL, lk_reduce_row, .targets = targets, .ignore_index = ignore_index,
                   .results = {.numbers = nlls, .logsumexps = logsumexps, .entropies = entropies});
    if (!entropies) return lk_logsumexp(call, logsumexps);
    return RUN(ENTROPY, lk_reduce_row, .results = {.numbers = entropies, .logsumexps = logsumexps});
}

lk_status lk_differentiate(lk_call *call, const lk_gradient *job) {
    if (call->rows.device != LK_CPU) return call->launch->backend->differentiate(call, job);
    lk_cpu_differentiate(job);
    return LK_OK;
}

lk_status lk_report_tokens(lk_call *call, const int64_t *targets, lk_report *reports) {
    return RUN(REPORT, lk_report_row, .targets = targets, .reports = reports);
}

lk_status lk_report_arrays(lk_call *call, const int64_t *targets, double *logprobs, int64_t *ranks,
                           int64_t k, int64_t *ids, double *values) {
    return RUN(REPORT, lk_report_row, .targets = targets,
               .results = {NULL, logprobs, ranks, k, ids, values, LK_FLOAT64, NULL, NULL});
}

lk_status lk_adjust(lk_call *call, const lk_output *out) {
    return RUN(ADJUST, lk_adjust_row, .output = out);
}

lk_status lk_filter_logits(lk_call *call, const lk_output *out) {
    return RUN(FILTER, lk_filter_row, .output = out);
}

int32_t lk_sampler_stages(const lk_sampler *sampler, lk_stage *stages, int32_t *early) {
    memcpy(stages, sampler->plan->stages, sizeof sampler->plan->stages);
    *early = sampler->plan->early_count;
    return sampler->plan->stage_count;
}

lk_status lk_log_softmax_after(lk_call *call, int32_t count, const lk_output *out) {
    if (call->rows.device != LK_CPU || !call->samplers) return LK_BAD_ARGUMENT;
    return RUN(FILTER, lk_stages_row, .output = out, .stage_count = count);
}

lk_status lk_log_softmax(lk_call *call, const lk_output *out) {
    return RUN(LOG_SOFTMAX, lk_log_softmax_row, .output = out);
}

lk_status lk_merge_probs(lk_call *call, const lk_output *out) {
    return RUN(MERGE_PROBS, lk_merge_probs_row, .output = out);
}

lk_status lk_summarise(lk_call *call, const lk_shard_query *query, double *table) {
    return RUN(SUMMARISE, lk_summarise_row, .query = query, .table = table);
}

lk_status lk_sample_listed(lk_call *call, const int64_t *ids, const lk_draw *draws,
                           int64_t *columns) {
    return RUN(SAMPLE_LISTED, lk_sample_listed_row, .targets = ids, .draws = draws,
               .results.tokens = columns);
}

lk_status lk_verify(lk_call *call, const lk_drafts *drafts, int64_t *tokens) {
    return RUN(VERIFY, lk_verify_row, .drafts = drafts, .results.tokens = tokens);
}

lk_status lk_beam_step(lk_call *call, const double *scores, int64_t k, lk_extension *extensions) {
    return RUN(BEAM, lk_beam_row, .scores = scores, .results.k = k, .extensions = extensions);
}

lk_status lk_sampler_sample(lk_call *call, const double *uniforms, int64_t *tokens,
                            lk_report *reports) {
    return RUN(SAMPLER_SAMPLE, lk_sampler_sample_row, .uniforms = uniforms, .reports = reports,
               .results.tokens = tokens);
}

lk_status lk_sampler_count_leaders(lk_call *call, int64_t *counts) {
    return RUN(COUNT_SURVIVORS, lk_count_survivors_row, .results.tokens = counts);
}

lk_status lk_sampler_next(lk_sampler *sampler, const float *logits, int64_t width, int64_t *token) {
    if (!sampler) return LK_BAD_ARGUMENT;
    if (token) *token = -1;
    lk_buffer buffer = lk_float_buffer(logits, width);
    lk_call call = lk_call_on(&buffer, 1, width);
    size_t size = lk_scratch_size(&call.rows);
    if (size > sampler->scratch_size) {
        free(sampler->scratch);
        sampler->scratch = malloc(size);
        sampler->scratch_size = sampler->scratch ? size : 0;
    }
    call.samplers = &sampler;
    call.scratch = sampler->scratch;
    call.scratch_size = sampler->scratch_size;
    lk_status status =
        size > call.scratch_size ? LK_NO_MEMORY : lk_sampler_sample(&call, NULL, token, NULL);
    strcpy(sampler->error, status == LK_NO_MEMORY ? LK_NO_MEMORY_ERROR : call.error);
    return status;
}

const char *lk_sampler_error(const lk_sampler *sampler) { return sampler ? sampler->error : ""; }
